"""What Chromium and Firefox make of the replay page, on a projector, a phone and in a notebook."""

import html
import json
import pkgutil
import re
import shutil
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise, product
from pathlib import Path
from unittest import mock

import pytest
from support import command, tokens
from support.firefox import Firefox

from paged_llama import paged
from paged_llama.options import SMALL_MODEL
from paged_llama.stats import HOLE

pytestmark = pytest.mark.slow

PROJECTOR = (1280, 720)
NOTEBOOK = (900, 720)
TABLET = (768, 1024)
PHONE = (390, 844)
PHONE_ON_ITS_SIDE = (844, 390)
FAULTS = Path(__file__).with_name("replay_faults.js").read_text("utf-8")
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
NASTY = "</script><img src=x onerror=alert(1)><!--<script> {{header}} \x1b[31m[bold]"


# ---- Recordings --------------------------------------------------------------------------------


@dataclass(frozen=True)
class Scene:
    """A run of the tiny Llama. Its prompts have these lengths, after a beginning that all share."""

    lengths: tuple[int, ...]
    new_tokens: int
    flags: str
    shared: int = 0


FOURS = "--block-size 4"
SCENES = {
    # Two samples of a prompt of 6 tokens, in 6 blocks of 4.
    "fork": Scene((6,), 5, f"{FOURS} --num-blocks 6 --max-seq-len 16 --samples 2"),
    # Blocks of 16 as rows, as numbered tiles, and as more small tiles than there is room for.
    "few": Scene((14, 30, 29, 12), 8, "--num-blocks 8", shared=16),
    "tight": Scene((14, 13, 29, 30, 45, 12, 28, 44, 60, 270, 31, 14), 8, "--num-blocks 40", 16),
    "large": Scene((*range(20, 260, 5), 9), 3, "--num-blocks 900 --block-size 8", 16),
    # Each of these has forks, prefix hits, chunks and preemptions.
    "crowded": Scene((10, 9, 5), 10, f"{FOURS} --num-blocks 14 --samples 2", shared=4),
    "speculate": Scene(
        (10, 9), 30, f"{FOURS} --num-blocks 16 --samples 2 --lesson speculate --draft 6", shared=4
    ),
    "window": Scene(  # the first prompt is longer than the pool
        (50, 9), 7, f"{FOURS} --num-blocks 6 --samples 2 --lesson window --window-blocks 2", 4
    ),
    "wide window": Scene(
        (5, 38),
        8,
        f"{FOURS} --num-blocks 10 --samples 2 --lesson window --window-blocks 4 --sink-blocks 2",
    ),
    "no sink": Scene(
        (5, 6),
        9,
        f"{FOURS} --num-blocks 2 --samples 2 --lesson window --window-blocks 1 --sink-blocks 0",
    ),
}
SMALL_STEPS = ("crowded", "speculate", "window")


@pytest.fixture(scope="module")
def record(tiny, tmp_path_factory):
    """record(scene, *flags) gives the path of a new page."""

    def write(scene, *more):
        folder = tmp_path_factory.mktemp("page")
        prompts = [tokens(scene.shared) + tokens(length) for length in scene.lengths]
        records = [{"prompt_token_ids": prompt} for prompt in prompts]
        (folder / "prompts.json").write_text(json.dumps(records))
        flags = ["--model", tiny, "--device", "cpu", "--attention", "torch", "--ignore-eos"]
        flags += ["--prompts", folder / "prompts.json", "--max-new-tokens", scene.new_tokens]
        flags += [*scene.flags.split(), *more, "--out", folder / "page.html"]
        command("replay", len(prompts), *flags)
        return folder / "page.html"

    return write


@pytest.fixture(scope="module")
def page_of(record, tmp_path_factory):
    """The page of one of SCENES, recorded once. "default" is that of the real model."""

    @cache
    def write(name):
        if name != "default":
            return record(SCENES[name])
        path = tmp_path_factory.mktemp("page") / "page.html"
        result = command("replay", "--model", SMALL_MODEL, "--device", "cpu", "--out", path)
        assert result.status == 0, result.err
        return path

    return write


# ---- Browsers ----------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def tab():
    api = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium")
    if not path:
        pytest.skip("no chromium")
    with api.sync_playwright() as playwright:
        unwanted = ["--disable-ipc-flooding-protection"]  # users' browsers throttle the address
        browser = playwright.chromium.launch(
            executable_path=path, args=CHROMIUM_FLAGS, ignore_default_args=unwanted
        )
        yield browser.new_page()
        browser.close()


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    path = shutil.which("firefox") or shutil.which("firefox-esr")
    if not path:
        pytest.skip("no firefox")
    with Firefox() as firefox:
        firefox.start(path, tmp_path_factory.mktemp("profile"))
        yield firefox


def load(browser, path, size, link):
    browser.goto("about:blank")  # or a new link to the same page would not reload it
    browser.set_viewport_size({"width": size[0], "height": size[1]})
    browser.goto(path.as_uri() + link)
    return browser


@pytest.fixture
def show(tab, page_of):
    """Opens a page, by its scene's name or its path. It may not fail, or ask for another file."""
    problems = []
    opened = set()
    asked = set()
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: problems.append(message.text),
        "request": lambda request: asked.add(request.url),
    }

    def open_page(page, size=PROJECTOR, link="", theme="light"):
        path = page if isinstance(page, Path) else page_of(page)
        opened.add(path.as_uri())
        tab.emulate_media(color_scheme=theme)
        return load(tab, path, size, link)

    for name, listener in listeners.items():
        tab.on(name, listener)
    yield open_page
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert (problems, asked) == ([], opened)


@pytest.fixture
def show_in_firefox(firefox, page_of):
    firefox.problems.clear()
    yield lambda name, size=PROJECTOR, link="": load(firefox, page_of(name), size, link)
    assert firefox.problems == []


@pytest.fixture(params=["show", "show_in_firefox"], ids=["chromium", "firefox"])
def show_in_each(request):
    return request.getfixturevalue(request.param)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def go_to_first(page, kind, words=""):
    """Goes to the first event of a kind that has these words, picks it, and returns it."""
    return page.evaluate(
        """([kind, words]) => {
        const wanted = (event) => event.kind === kind && event.text.includes(words);
        goTo(frames.findIndex(({ events }) => events.some(wanted)));
        pickEvent(currentEvents().find(wanted));
        return pickedEvent();
    }""",
        [kind, words],
    )


def reload(page):
    page.wait_for_function("() => location.hash === `#${currentLink()}`")
    page.reload()


# ---- What it shows -----------------------------------------------------------------------------


@pytest.mark.parametrize(("name", "victim"), [("crowded", 0), *product(SMALL_STEPS, [-1])])
def test_the_page_agrees_with_the_scheduler_at_every_step(record, show, monkeypatch, name, victim):
    truth = []

    def measure(self, real=paged.Scheduler.measure):
        real(self)
        truth.append(
            {
                "counts": list(self.blocks.ref_count),
                "cached": sorted(set(self.blocks.hash_of) & set(self.blocks.free)),
                "tables": [list(seq.block_table) for seq in self.running],
                "waste": f"{self.stats.empty} of {self.stats.held} held slots empty",
                "computed": self.stats.computed,
            }
        )

    monkeypatch.setattr(paged.Scheduler, "victim", lambda self, candidates: candidates[victim])
    monkeypatch.setattr(paged.Scheduler, "measure", measure)
    page = show(record(SCENES[name], "--max-batch-tokens", 9))
    kinds = page.evaluate("frames.flatMap(({ events }) => events.map(({ kind }) => kind))")
    assert {"preempted", "copied", "shared"} <= set(kinds)
    assert page.locator("#pool .pending").count() > 0  # the first prompt is in mid-prefill
    seen = page.evaluate(
        """(hole) => {
        let computed = 0;
        const steps = range(frames.length).filter((frame) => frames[frame].moment === "computed");
        return steps.map((frame) => {
            goTo(frame);
            const blocks = range(numBlocks).map((number) => blockAt(number));
            const { running } = queuesAt();
            computed += sum(running.map((seq) => sequenceAt(seq).computed - firstWritten(seq)));
            return {
                counts: blocks.map((block) => block.holders.length),
                cached: range(numBlocks).filter((n) => statusOfBlock(blocks[n]) === "cached"),
                tables: running.map((seq) => tableOf(seq).map((block) => block ?? hole)),
                waste: byId("paged-figures").textContent.match(/\\d+ of \\d+ held slots empty/)[0],
                computed,
            };
        });
    }""",
        HOLE,
    )
    assert seen == truth


def test_slots_that_await_their_chunk_are_waste_on_neither_side(record, show):
    page = show(record(Scene((100,), 2, "--num-blocks 8 --max-seq-len 128 --max-batch-tokens 20")))
    assert page.text_content("#paged-figures").endswith("12 of 112 held slots empty (11%)")
    assert page.text_content("#naive-figures").endswith("28 of 128 held slots empty (22%)")
    assert page.locator("#pool .pending").count() == 80
    assert "pending" in page.inner_text("main .legend")


def test_markup_stays_text(tiny, tmp_path, show):
    model = shutil.copytree(tiny, tmp_path / "<img src=x>")  # the page names the model too
    flags = ["--model", model, "--device", "cpu", "--attention", "torch", "--num-blocks", 8]
    out = tmp_path / "page.html"
    command("replay", *flags, "--prompt", NASTY, "--max-new-tokens", 2, "--out", out)
    page = show(out)
    shown = NASTY.replace("\x1b", r"\x1b")
    assert shown in page.text_content("#text")
    assert shown.replace(" ", "␣") in "".join(texts(page, "#pool .token"))
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_a_page_with_nothing_but_a_refusal(record, show):
    page = show(record(Scene((40,), 2, "--num-blocks 1")))
    for key in ("j", "ArrowDown", "ArrowRight", "m"):
        page.keyboard.press(key)
    page.click("#pool .row")
    assert "Request A was refused: the prompt needs 3 blocks" in page.inner_text("#events")


@pytest.mark.parametrize("size", [PROJECTOR, PHONE], ids=str)
def test_refusals_among_other_requests_open_the_page_and_have_a_mark(record, show, size):
    page = show(record(Scene((90, 5, *range(91, 98), 6), 3, "--num-blocks 4")), size)
    assert page.inner_text("#step") == "Before step 1"
    assert "never joins the queue" in page.inner_text("#meaning")
    assert texts(page, "#sequences .chip") == ["B", "J"]
    refused = set()
    for _ in range(8):
        refused.update(re.findall(r"Request (\w) was refused", page.inner_text("#events")))
        page.click("#more")
    assert refused == set("ACDEFGHI")
    assert page.evaluate(FAULTS) == []
    page.click("#marks .refused")
    assert page.inner_text("#step") == "Before step 1"


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("crowded", "paged_llama.paged.KVCache.compute"),
        ("speculate", "paged_llama.extras.speculate.Speculator.trim_table"),
        ("window", "paged_llama.tools.replay.recorder.Recorder.record_queues"),  # in mid-frame
    ],
)
def test_a_recording_cut_short_by_ctrl_c_says_so(record, show, name, where):
    real = pkgutil.resolve_name(where)
    calls = []

    def interrupt_the_fifth(*args):
        calls.append(args)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return real(*args)

    with mock.patch(where, interrupt_the_fifth):
        page = show(record(SCENES[name]), PHONE)
    page.keyboard.press("End")
    assert re.search(r"The run ends here, with \d requests? unanswered", page.inner_text("#events"))
    assert page.evaluate(FAULTS) == []


def test_any_token_has_its_address_spelled_out(show):
    page = show("fork", link="#step=4")
    assert "position 8: logical block 8 // 4 = 2 → physical block 3," in page.inner_text("#address")
    page.click("#pool .row:nth-child(2) [data-position='5']")  # a block of the other sample's
    assert page.text_content("#chosen") == "A2"
    assert "5 // 4 = 1 → physical block 1, offset 5 % 4 = 1" in page.inner_text("#address")
    shown = "(token) => getComputedStyle(token, '::before').content"
    assert page.locator("#logical .picked").evaluate(shown) == '"5"'
    assert "6 physical blocks of 4 slots" in page.inner_text("#physical h3")


def test_the_words_of_paging_open_the_glossary(show):
    page = show("fork")
    for word in ["Block table", "Logical block", "physical block", "Prefill", "Reference count"]:
        page.locator("main a", has_text=word).click()
        assert page.inner_text("dt.asked").lower() == word.lower()
        page.keyboard.press("Escape")
    page.click("#chosen")
    assert "its sequences are A1 and A2" in page.inner_text("dd.asked")


def test_a_slab_with_no_room_for_a_row_says_so_and_counts_all_that_it_loses(record, show):
    page = show(record(Scene((40, 50), 2, "--num-blocks 6")))
    assert "a full row needs 1,024 slots and there are only 96" in page.inner_text("#too-long")
    assert page.inner_text("#naive h3") == "Same memory: 1 row of 52 slots"
    assert page.inner_text("#spare") == "44 spare slots: too few for a row"
    figures = "1 running, 56 of 96 held or spare slots empty (58%)"
    assert page.text_content("#naive-figures") == figures


@pytest.mark.parametrize("name", ["default", "tight", "large"])
def test_naive_loses_in_every_frame(show, name):
    figures = show(name).evaluate("""() => range(frames.length).flatMap((frame) => {
        goTo(frame);
        const shown = ["naive", "paged"].map((side) => byId(`${side}-figures`).textContent);
        return queuesAt().running.length > 0 ? [shown] : [];
    })""")
    assert len(figures) > 10
    for both in figures:
        naive, paged = ([*map(int, re.findall(r"\d+", text.replace(",", "")))] for text in both)
        assert naive[-3] / naive[-2] > paged[-3] / paged[-2]
        assert naive[:-3] == ([naive[0], paged[0]] if naive[0] < paged[0] else [paged[0]])


def test_only_blocks_in_several_tables_are_called_shared(show):
    page = show("tight")
    event = go_to_first(page, "reused")
    signs = texts(page, "#pool .tile .note")
    holders = texts(page, "#pool .tile > b")
    seen = {(signs[block], holders[block]) for block in event["blocks"][1:]}
    assert seen == {("~", page.text_content("#chosen"))}
    assert texts(page, "#pool .shared .note") == ["="]  # block 0, which every prompt begins with
    found = 16 * len({0, *event["blocks"]})
    assert page.locator("#logical .fresh").first.get_attribute("data-position") == str(found)


def test_a_block_that_no_table_leads_to_says_what_it_holds(show):
    page = show("default", link="#step=8&seq=A1")
    page.locator("#pool .cached .token").nth(1).click()
    said = "make at position 1 is still in physical block 6, which is in no table"
    assert said in page.inner_text("#address")
    assert (page.text_content("#chosen"), texts(page, ".picked")) == ("D", ["make"])
    reload(page)
    assert page.url.endswith("#step=8&seq=D&pos=1&block=6")
    assert texts(page, ".picked") == ["make"]
    page.keyboard.press("Home")
    page.click("#pool .free")
    assert page.inner_text("#address") == "Physical block 0 is free, and not cached."


def test_a_huge_block_draws_its_tokens_and_counts_the_rest(record, show):
    page = show(record(Scene((600,), 2, "--num-blocks 1 --block-size 8192")))
    assert page.locator("#logical .token").count() == 600
    assert page.inner_text("#logical .strip > small") == "and 7,336 more"
    page.click("#logical .picked", trial=True)


@pytest.mark.parametrize(
    ("length", "figures"),
    [(2, "1,022 of 1,024 held slots empty (>99%)"), (1022, "2 of 1,024 held slots empty (<1%)")],
)
def test_waste_is_never_rounded_to_all_or_nothing(record, show, length, figures):
    page = show(record(Scene((length,), 1, "--num-blocks 1 --block-size 1024")))
    assert page.text_content("#naive-figures") == f"1 running, {figures}"
    assert page.text_content("#paged-figures") == f"1 running in 1 of 1 block, {figures}"
    assert not re.search(r"(?<![\d,])1 (\w+ )?(block|slot|row|token)s", page.inner_text("main"))


def test_every_sequence_has_a_colour_of_its_own(show):
    chips = show("large").locator("#sequences .chip")
    colours = chips.evaluate_all("""(chips) => {
        const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
        return chips.map((chip) => {
            chip.parentElement.dataset.status = "running";
            pen.fillStyle = getComputedStyle(chip).backgroundColor;
            pen.fillRect(0, 0, 1, 1);
            return [...pen.getImageData(0, 0, 1, 1).data];
        });
    }""")
    assert len(set(map(tuple, colours))) == 49
    for one, other in combinations(colours[:12], 2):
        assert max(abs(a - b) for a, b in zip(one, other, strict=True)) > 20


# ---- Events ------------------------------------------------------------------------------------


def test_a_mark_pauses_and_shows_the_table_of_the_sequence_that_it_explains(show):
    page = show("crowded", link="#step=1&seq=A1")
    seen = page.locator("#marks button").evaluate_all("""(marks) => marks.map((mark) => {
        follow(0);
        play();
        mark.click();
        const explained = document.querySelector("#events .explained");
        return {
            mark: mark.title,
            shown: `${byId("step").textContent}: ${explained.firstChild.classList[1]}`,
            explained: explained.querySelector(".chip").textContent,
            table: byId("chosen").textContent,
            button: byId("play").textContent,
        };
    })""")
    assert len({click["table"] for click in seen}) > 3
    for click in seen:
        assert (click["shown"], click["table"]) == (click["mark"], click["explained"])
        assert click["button"] == "Play"


def test_a_sequence_is_followed_until_it_is_clicked_again(show):
    page = show("default", link="#step=8")
    assert page.text_content("#chosen") == "D"  # which is preempted there
    page.locator("#sequences button").nth(2).click()
    assert page.text_content("#chosen") == "B"
    assert page.inner_text("#meaning").startswith("The table is that of B.")
    page.keyboard.press("ArrowRight")
    assert page.text_content("#chosen") == "B"
    page.keyboard.press("ArrowLeft")
    page.locator("#sequences button").nth(2).click()
    assert page.text_content("#chosen") == "D"


@pytest.mark.parametrize("name", ["tight", "crowded"])
def test_on_a_phone_every_preemption_has_a_mark_and_leads_to_its_resumption(show, name):
    page = show(name, PHONE)
    titles = page.evaluate("""() => range(frames.length)
        .filter((frame) => frames[frame].events.some(({ kind }) => kind === "preempted"))
        .map((frame) => `${titleOf(frame)}: preempted`)""")
    assert len(titles) > 1
    for title in titles:
        page.get_by_title(title, exact=True).click()
        victim = page.text_content("#chosen")
        first = page.locator("#events li:visible").first
        assert first.inner_text().startswith(f"! preempted {victim} ")
        step = re.search(r"It resumes in step (\d+)", first.inner_text())[1]
        first.locator(".link").click()
        assert (page.inner_text("#step"), page.text_content("#chosen")) == (f"Step {step}", victim)
        assert f"{victim} resumes" in page.text_content("#events")


def test_more_preemptions_than_round_marks_have_room_for_get_narrow_ones(record, show):
    page = show(record(Scene((4,) * 40, 6, f"{FOURS} --num-blocks 3 --no-prefix-cache")), PHONE)
    count = page.evaluate(
        "frames.filter(({ events }) => events.some(({ kind }) => kind === 'preempted')).length"
    )
    boxes = [mark.bounding_box() for mark in page.locator("#marks .preempted").all()]
    assert len(boxes) == count > PHONE[0] / 24
    for left, right in pairwise(boxes):
        assert left["x"] >= 0 and left["x"] + left["width"] <= right["x"] + 0.1 < PHONE[0]


@pytest.mark.parametrize("size", [PROJECTOR, PHONE], ids=str)
def test_many_events_are_counted_explained_and_all_reachable(show, size):
    page = show("large", size)
    expected = page.evaluate(
        "frames[1].events.map(({ seq, text }) => `${sequences[seq].name} ${text}.`)"
    )
    first = page.inner_text("#more")
    assert re.fullmatch(rf"1.\d of {len(expected)} events .", first)
    read = []
    while len(read) < len(expected):
        read += [text.split(" ", 2)[2] for text in texts(page, "#events li:visible")]
        assert page.text_content("#chosen") == page.text_content("#events .explained .chip")
        page.keyboard.press("m")
    assert sorted(read) == sorted(expected) and page.inner_text("#more") == first
    page.click("#more")
    assert page.inner_text("#more") != first
    page.click("#forward")
    page.click("#back")
    assert page.inner_text("#more") == first


# ---- The lessons -------------------------------------------------------------------------------


def test_guesses_appear_in_their_slots_and_are_then_accepted_or_rejected(show_in_each):
    verdicts = show_in_each("speculate").evaluate("""() => frames.flatMap(({ events }, frame) => {
        const words = (selector) => [...document.querySelectorAll(selector)]
            .map((target) => target.textContent);
        return events.filter(({ text }) => text.startsWith("keeps")).flatMap(({ seq, text }) => {
            setFollowed(seq);
            goTo(frame - 1);
            const guesses = words("#logical .guess");
            const table = words("#logical .entry");
            goTo(frame);
            if (sequenceAt(seq).status !== "running") return [];
            const rows = table.map((number) => `#pool .row:nth-child(${Number(number) + 1})`);
            return [{
                text,
                guesses,
                accepted: words("#logical .accepted"),
                rejected: rows.flatMap((row) => words(`${row} .rejected`)),
                back: table.slice(sequenceAt(seq).tableLength),
                free: words("#pool .free.marked .number"),
            }];
        });
    })""")
    assert any(verdict["accepted"] for verdict in verdicts)
    assert any(verdict["back"] for verdict in verdicts)
    for verdict in verdicts:
        kept = int(re.match(r"keeps (\d+) of", verdict["text"])[1])
        assert verdict["accepted"] == verdict["guesses"][:kept]
        assert verdict["rejected"] == verdict["guesses"][kept:]
        assert set(verdict["back"]) <= set(verdict["free"])
        if verdict["rejected"]:
            assert verdict["text"].endswith(f"not “{verdict['rejected'][0]}”")


def test_a_struck_out_guess_has_its_own_address(show):
    page = show("speculate")
    [block, *_] = go_to_first(page, "rejected", "gives back")["blocks"]
    guess = page.locator("#pool .row").nth(block).locator(".rejected").first
    position = guess.get_attribute("data-position")
    guess.click()
    for _ in range(2):
        address = page.inner_text("#address")
        assert address.startswith(f"Rejected {guess.text_content()} at position {position}:")
        assert f"physical block {block}, offset {position} % 4 = 0" in address
        assert texts(page, "#pool .picked.rejected") == [guess.text_content()]
        reload(page)


@pytest.mark.parametrize(
    ("name", "sinks", "window"), [("window", 1, 2), ("wide window", 2, 4), ("no sink", 0, 1)]
)
def test_a_window_leaves_holes_between_its_sinks_and_its_latest_blocks(show, name, sinks, window):
    page = show(name, PHONE)
    assert re.findall(r"\d+", page.inner_text("#window")) == [
        f"{window}",
        f"{4 * window}",
        f"{sinks}",
    ]
    tables = page.evaluate("""() => frames.flatMap(({ step, events }, frame) =>
        queuesAt(frame).running.map((seq) => {
            setFollowed(seq);
            goTo(frame);
            const rowsWith = (selector) =>
                range(tableRows.length).filter((row) => tableRows[row].matches(selector));
            return {
                step,
                seq,
                request: sequences[seq].request,
                table: tableOf(seq),
                slid: events.some((event) => event.kind === "slid" && event.seq === seq),
                sinks: rowsWith(":has(.sink)"),
                holes: rowsWith(".hole"),
                outlined: rowsWith(".hole.marked"),
                addresses: rowsWith(".hole").map((row) => {
                    tableRows[row].click();
                    return byId("address").textContent;
                }),
            };
        }))""")
    assert any(len(seen["holes"]) > 1 for seen in tables)
    history = {}  # for each sequence and logical block: its last physical block, and when it went
    for seen in tables:
        parent = next(other["seq"] for other in tables if other["request"] == seen["request"])
        own = history.setdefault(seen["seq"], deepcopy(history.get(parent, {})))
        for logical, block in enumerate(seen["table"]):
            if block is not None:
                own[logical] = {"block": block}
        length = len(seen["table"])
        assert seen["sinks"] == list(range(min(sinks, length)))
        assert seen["holes"] == list(range(sinks, length - window))
        assert seen["outlined"] == (seen["holes"][-1:] if seen["slid"] else [])
        for logical, address in zip(seen["holes"], seen["addresses"], strict=True):
            step = own[logical].setdefault("step", seen["step"])
            assert address.endswith(
                f"hole. Block {own[logical]['block']} went back in step {step}."
            )


def test_a_windows_words_are_in_the_glossary_and_a_hole_has_no_arrow(show):
    page = show("window")
    go_to_first(page, "slid")
    assert page.locator("#arrows path").count() == 3
    page.click("#logical .hole .entry")
    for word in ["Hole", "Sink", "Window"]:
        page.click(f"main [data-term={word.lower()}]")
        assert page.inner_text("dt.asked") == word
        page.keyboard.press("Escape")


def test_a_sequence_longer_than_the_memory_loses_its_naive_row(record, show):
    path = record(Scene((6,), 20, f"{FOURS} --num-blocks 4 --lesson window --window-blocks 2"))
    page = show(path, link="#step=11")
    assert page.text_content("#naive-figures") == "1 running, 4 of 16 held slots unused (25%)"
    assert page.text_content("#left-out") == ""
    page.keyboard.press("ArrowRight")
    assert page.text_content("#left-out") == "No row forA"
    assert "a sequence outgrows it" in page.inner_text("#too-long")


# ---- Layout ------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *product(["default", "few", "tight", "large", "speculate", "window"], [PROJECTOR, PHONE]),
        *product(["default"], [NOTEBOOK, TABLET, PHONE_ON_ITS_SIDE]),
        ("wide window", PHONE),
        ("wide window", PHONE_ON_ITS_SIDE),
        ("no sink", TABLET),
    ],
    ids=str,
)
def test_every_frame_shows_every_token_and_what_its_text_names(show, name, size):
    assert show(name, size).evaluate(FAULTS) == []


@pytest.mark.parametrize(
    ("name", "size"), [("default", PROJECTOR), ("window", PHONE), ("large", PROJECTOR)], ids=str
)
def test_so_does_every_frame_in_firefox(show_in_firefox, name, size):
    assert show_in_firefox(name, size).evaluate(FAULTS) == []


@pytest.mark.parametrize("size", [PROJECTOR, TABLET, PHONE, PHONE_ON_ITS_SIDE], ids=str)
def test_no_word_of_the_default_run_is_cut(show, size):
    cut = show("default", size).evaluate("""() => ["pool", "sequence", "naive"].flatMap((panel) => {
        switchPanel(panel);
        return [1, 8, 13, lastFrame - 1].flatMap((frame) => {
            goTo(frame);
            const words = [...document.querySelectorAll(".token, .status, h1, #controls > button")];
            const isCut = (word) => word.scrollWidth > word.clientWidth;
            return words.filter(isCut).map((word) => word.textContent);
        });
    })""")
    assert cut == []


def test_skipped_rows_of_the_pool_are_named_and_a_click_shows_them(show):
    page = show("large")
    page.evaluate("setFollowed(0); goTo(frames.findIndex(({ step }) => step === 7))")
    page.evaluate("pickBlock(0)")
    marker = page.locator("#pool .skipped").first
    first, last = map(int, re.search(r"blocks (\d+)\D(\d+) skipped", marker.inner_text()).groups())
    tiles = page.locator("#pool .tile")
    visible = [tiles.nth(block).is_visible() for block in (first - 1, first, last, last + 1)]
    assert visible == [True, False, False, True]
    marker.click()
    assert tiles.nth(first).is_visible() and page.locator("#pool .skipped").count() == 0


def test_a_pool_that_scrolls_says_which_blocks_are_in_view(show):
    page = show("large")
    page.evaluate("goTo(frames.findLastIndex(({ moment }) => moment === 'computed'))")
    first, last = map(int, re.findall(r"\d+", page.inner_text("#in-view")))
    assert 0 < first <= page.evaluate("addressedToken().block") <= last
    page.evaluate("byId('pool').scrollTop = 0")
    page.wait_for_selector("#in-view:has-text('↕ 0')")
    assert not show("tight").is_visible("#in-view")


def test_a_phone_shows_one_view_at_a_time_and_the_answer_follows_its_text(record, show):
    page = show(record(Scene((300,), 100, "--num-blocks 64")), PHONE, "#step=100")
    for view, box in [("Naive slab", "#slab"), ("Paged pool", "#pool"), ("Sequence", "#text")]:
        page.get_by_role("button", name=view).click()
        assert [one for one in ("#pool", "#text", "#slab") if page.is_visible(one)] == [box]
    top, rest = page.evaluate("""() => {
        const { scrollTop, scrollHeight, clientHeight } = byId("text");
        return [scrollTop, scrollHeight - clientHeight - scrollTop];
    }""")
    assert top > 0 and rest < 1


def is_dark(page):
    paper, ink = page.evaluate("""() => ["backgroundColor", "color"].map(
        (part) => getComputedStyle(document.body)[part].match(/\\d+/)[0])""")
    return int(paper) < int(ink)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_theme_follows_the_system_until_it_is_switched(show, theme):
    page = show("fork", theme=theme)
    assert is_dark(page) == (theme == "dark")
    page.click("#theme")
    assert is_dark(page) != (theme == "dark")


# ---- Controls ----------------------------------------------------------------------------------


def test_stepping_and_choosing_by_keyboard(show):
    page = show("fork")

    def press(key):
        page.keyboard.press(key)
        return page.inner_text("#step")

    assert texts(page, "#logical .entry") == ["0", "1"]
    assert press("ArrowRight") == "End of step 1" and "A2 forks" in page.inner_text("#events")
    assert press("ArrowRight") == "Step 2" and "copied" in page.inner_text("#events")
    assert texts(page, "#logical .entry") == ["0", "2"]
    assert texts(page, "#pool .users") == ["×2A1A2", "×1A2» source", "×1A1» copy", *["free"] * 3]
    assert page.locator("#pool .fresh").count() == page.locator("#arrows path").count() == 2
    assert page.inner_text("#paged-figures").endswith("6 blocks, 2 of 12 held slots empty (17%)")
    figures = "1 of 2 running, 17 of 24 held or spare slots empty (71%)"
    assert page.text_content("#naive-figures") == figures
    assert page.text_content("#left-out") == "No row forA2"
    press("j")
    assert texts(page, "#logical .entry") == ["0", "1"]
    assert press("Shift+ArrowRight") == "Step 4"
    assert press("End") == press("ArrowRight") == "End of step 5"
    assert press("Home") == press("ArrowLeft") == "Before step 1"
    page.focus("#slider")
    assert press("ArrowRight") == "Step 1"  # once, though the slider also knows the key
    page.locator("#sequences button").first.press("Enter")
    assert page.text_content("#chosen") == "A1"


def test_tokens_blocks_and_events_are_reached_by_keyboard(show):
    page = show("fork", link="#step=4")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.text_content("#chosen"), page.inner_text("#address")

    assert "position 7:" in press("ArrowUp")[1]
    assert "position 4:" in press("Shift+ArrowUp", "ArrowDown")[1]
    page.focus("#text")
    name, address = press("Tab", "ArrowUp")  # from A1's copy to the block that A2 kept
    assert name == "A2" and "physical block 1," in address
    assert press(*["ArrowDown"] * 9)[1] == "Physical block 5 is free, and not cached."
    page.focus("#events")
    press("ArrowUp", "ArrowDown")
    assert texts(page, "#events .explained") == texts(page, "#events li")[1:]


@pytest.mark.parametrize("size", [PROJECTOR, PHONE], ids=str)
def test_a_click_on_a_token_pauses_and_picks_it(show_in_each, size):
    page = show_in_each("few", size, "#step=2&seq=A&view=sequence")
    for position in (0, 19, 30):
        x, y = page.evaluate(
            """(position) => {
            byId("play").click();
            const cell = document.querySelector(`#logical [data-position="${position}"]`);
            const { x, y, width, height } = cell.getBoundingClientRect();
            return [x + width / 2, y + height / 2];
        }""",
            position,
        )
        page.mouse.click(x, y)
        button, address = page.evaluate("() => [byId('play').innerText, byId('address').innerText]")
        assert button == "Play" and f" at position {position}:" in address


def test_marks_and_the_event_buttons_go_to_events(show):
    page = show("fork", PHONE)
    page.click("#marks .copied")
    assert page.inner_text("#step") == "Step 2"
    page.click("#next")
    assert page.inner_text("#step") == "Step 4"
    page.click("#previous")
    assert page.inner_text("#step") == "Step 2"


def test_space_presses_a_button_reached_by_keyboard_and_plays_after_a_click(show):
    page = show("fork")
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    assert page.is_visible("#glossary") and page.inner_text("#play") == "Play"
    page.keyboard.press("Escape")
    page.click("#back")
    page.keyboard.press("Space")
    assert page.inner_text("#play") == "Pause"
    page.wait_for_function("() => view.frame >= 1")
    page.keyboard.press("Space")
    assert page.inner_text("#play") == "Play"


def test_the_address_links_to_a_step_and_a_position(show):
    page = show("fork")
    page.click("#forward")
    page.click("#logical [data-position='2']")
    reload(page)
    assert page.url.endswith("#step=1-end&seq=A2&pos=2")
    assert (page.inner_text("#step"), page.text_content("#chosen")) == ("End of step 1", "A2")
    assert "position 2:" in page.inner_text("#address")
    page.evaluate("location.hash = 'step=3'")
    page.wait_for_selector("#step:text-is('Step 3')")


def test_a_reload_keeps_the_page_of_events_the_panel_and_the_theme(show):
    page = show("large", PHONE)
    for button in ("#more", "#more", "#events li:visible >> nth=1", "#theme", "[value=sequence]"):
        page.click(button)
    before = page.inner_text("main"), page.inner_text("#events .explained")
    reload(page)
    assert (page.inner_text("main"), page.inner_text("#events .explained")) == before
    assert is_dark(page) and not page.inner_text("#more").startswith("1\N{EN DASH}")


@pytest.mark.parametrize(
    ("link", "title", "corrected"),
    [
        ("#step=999&seq=%", "End of step 5", "#step=5-end"),
        ("#step=3-end&seq=A2&pos=99", "Step 3", "#step=3&seq=A2"),
        ("#step=-4&pos=0&block=99", "Before step 1", "#step=0"),
        ("#step=x&pos=x&event=9&theme=x&view=x", "Step 1", "#step=1"),
    ],
)
def test_a_wrong_link_shows_the_nearest_step_and_is_corrected(show, link, title, corrected):
    page = show("fork", link=link)
    assert (page.inner_text("#step"), page.evaluate("location.hash")) == (title, corrected)


def test_fast_scrubbing_leaves_the_link_right(show_in_each):
    link = show_in_each("fork").evaluate("""async () => {
        for (const value of [...range(250).map((n) => n % 3), 4]) {
            byId("slider").value = value;
            byId("slider").dispatchEvent(new Event("input"));
        }
        await new Promise((done) => setTimeout(done, 2 * LINK_INTERVAL));
        return location.hash;
    }""")
    assert link == "#step=3"


@pytest.mark.parametrize("sandbox", ["", "sandbox='allow-scripts'"])
def test_it_works_inside_a_notebook(page_of, tmp_path, show, sandbox):
    page = html.escape(page_of("fork").read_text("utf-8"))
    cell = f"<iframe {sandbox} width=900 height=700 srcdoc='{page}'></iframe>"
    path = tmp_path / "notebook.html"
    path.write_text(f"<meta charset=utf-8>{cell}<p style='height: 2000px'>", "utf-8")
    notebook = show(path)
    inner = notebook.frame_locator("iframe")
    inner.locator("#marks .copied").click()
    assert inner.locator("#step").inner_text() == "Step 2"
    assert (notebook.url, notebook.evaluate("scrollY")) == (path.as_uri(), 0)
