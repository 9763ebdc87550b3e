"""The test bench for the checks in pool.py: it calls a student's pool, and verifies each call.

Sequences are referred to by the names that the transcript shows, such as "a". The student may
choose any free block, and any hash function for the prefix cache.
"""

from dataclasses import dataclass

from paged_llama.tools.lab.case import Case, Mismatch, expect
from paged_llama.tools.lab.checks.bench import Bench, Prefix, Sharing


@dataclass(frozen=True)
class ExpectedAllocation:
    """What a call of `allocate` should do, worked out before the call."""

    old_table: list[int]
    old_num_computed: int
    hits: list[int | None]  # the blocks that the prefix cache must find, for a new table
    to_copy: list[int]  # the shared blocks that the sequence is about to write in
    cost: int  # how many free blocks it needs
    num_free: int


class PoolBench(Bench):
    def __init__(self, case: Case, sharing: Sharing, num_blocks: int, block_size: int) -> None:
        super().__init__(case, sharing, num_blocks, block_size)
        # The prefix that each block was published under, until the block is reused.
        self.published: dict[int, Prefix] = {}
        # The prefixes that the prefix cache must find. If two blocks hold the same prefix, the
        # cache may remember either, so the prefix leaves this set when either block is reused.
        self.findable: set[Prefix] = set()
        if self.has_ref_counts:  # `fork` is a method of Scheduler
            case.do("scheduler = Scheduler(pool, max_batch_tokens=99, max_running=99)")

    # ---- What a check can do ----

    def new(self, name: str, tokens: list[int]) -> bool:
        """Make a sequence, and allocate for it."""
        self.seqs[name] = self.case.do(f"{name} = sequence({tokens})")
        return self.allocate(name)

    def prefill(self, name: str, tokens: list[int]) -> None:
        """Make a sequence, allocate for it, and compute all its tokens."""
        self.new(name, tokens)
        self.compute(name)

    def grow(self, name: str, tokens: list[int]) -> bool:
        """Add tokens to a sequence, and allocate for them."""
        self.case.do(f"{name}.tokens.extend({tokens})")
        return self.allocate(name)

    def allocate(self, name: str) -> bool:
        """Call pool.allocate, verify all its effects, and return whether the sequence fitted."""
        seq = self.seqs[name]
        plan = self._plan_allocation(name)
        holders_before = self.holders()
        snapshot_before = self._snapshot()
        copies_before = len(self.copies)

        fits = self.case.do(f"pool.allocate({name})")

        self._verify_return_value(plan, fits)
        self.verify_invariants()
        if not fits:
            unchanged = self._snapshot() == snapshot_before
            expect(unchanged, "no change, as it returned False", "a change")
            return False

        table = seq.block_table
        self.case.expect_equal(f"the length of {name}'s table", len(table), self.blocks_needed(seq))
        if plan.old_table:
            self.case.expect_equal(f"{name}.num_computed", seq.num_computed, plan.old_num_computed)
            new_blocks = table[len(plan.old_table) :]
        else:
            self._verify_hits(name, plan)
            new_blocks = table[seq.num_computed // self.block_size :]
        self._verify_copies(name, plan, self.copies[copies_before:])
        for block in new_blocks:
            if holders_before[block]:
                raise Mismatch(f"{name} to get a free block", f"{block}, which was in use")
            self.memory[block] = [None] * self.block_size
        self._forget_taken_blocks(name, plan)
        self.verify_slots(seq, seq.num_computed)
        return True

    def compute(self, name: str, count: int | None = None) -> None:
        """Imitate a step: publish and write the next `count` tokens, by default all that remain."""
        seq = self.seqs[name]
        start = seq.num_computed
        end = len(seq.tokens) if count is None else start + count
        if self.has_prefix_cache:
            self.case.do(f"pool.publish({name}, {start}, {end})")
            self.verify_invariants()
            for logical in range(start // self.block_size, end // self.block_size):
                prefix = tuple(seq.tokens[: (logical + 1) * self.block_size])
                self.published[seq.block_table[logical]] = prefix
                self.findable.add(prefix)
        self.write(seq, start, end)
        self.case.do(f"{name}.num_computed = {end}")

    def release(self, name: str) -> None:
        seq = self.seqs[name]
        tokens = list(seq.tokens)
        self.case.do(f"pool.release({name})")
        self.case.expect_equal(f"{name}'s table", seq.block_table, [])
        self.verify_invariants()
        self.case.expect_equal(f"{name}.num_computed", seq.num_computed, 0)
        self.case.expect_equal(f"{name}.tokens", seq.tokens, tokens)

    def fork(self, parent_name: str, name: str) -> None:
        """Call scheduler.fork, and verify that the child has the same blocks but its own lists."""
        case = self.case
        parent = self.seqs[parent_name]
        scheduler = case.namespace["scheduler"]
        if parent not in scheduler.running:  # the contract promises a parent that is running
            parent.status = case.namespace["Status"].RUNNING
            scheduler.running.append(parent)

        child = case.do(f"{name} = scheduler.fork({parent_name}, sample=1)")

        is_new = isinstance(child, case.namespace["Sequence"]) and child is not parent
        expect(is_new, "a new Sequence", case.show(child))
        self.seqs[name] = child
        for field in ("tokens", "block_table", "num_computed"):
            case.expect_equal(f"{name}.{field}", getattr(child, field), getattr(parent, field))
        for field in ("tokens", "block_table", "hashes"):
            if getattr(child, field) is getattr(parent, field):
                raise Mismatch(f"{name}.{field} to be a list of its own", f"{parent_name}'s list")
        self.verify_invariants()
        expect(child.request is parent.request, f"{parent_name}'s request", "another one")
        case.expect_equal(f"{name}.sample", child.sample, 1)
        if child.random.getstate() != child.request.random_stream(1).getstate():
            raise Mismatch(f"{name}.random to be the stream of its own sample", "another stream")
        case.expect_equal(f"{name}.status", child.status, self.status("RUNNING"))
        case.expect_equal("the end of scheduler.running", scheduler.running[-1:], [child])

    # ---- Verifying a call of `allocate` ----

    def _snapshot(self) -> object:
        """Everything that a refused allocation must leave as it was."""
        tables = [(list(seq.block_table), seq.num_computed) for seq in self.seqs.values()]
        return tables, sorted(self.pool.free), len(self.copies)

    def _plan_allocation(self, name: str) -> ExpectedAllocation:
        seq = self.seqs[name]
        holders = self.holders()
        to_write = seq.block_table[seq.num_computed // self.block_size :]
        to_copy = [block for block in to_write if holders[block] > 1]

        cached = [] if seq.block_table else self._findable_prefixes(seq.tokens)
        # A cache hit on a free block uses up a free block, as a new block does. A hit on a block
        # that another table holds uses none.
        free_and_cached = {prefix for block, prefix in self.published.items() if not holders[block]}
        hits_in_use = len(set(cached) - free_and_cached)
        block_with = {prefix: block for block, prefix in self.published.items()}
        return ExpectedAllocation(
            old_table=list(seq.block_table),
            old_num_computed=seq.num_computed,
            hits=[block_with.get(prefix) for prefix in cached],
            to_copy=to_copy,
            cost=self.blocks_needed(seq) - len(seq.block_table) + len(to_copy) - hits_in_use,
            num_free=len(self.pool.free),
        )

    def _findable_prefixes(self, tokens: list[int]) -> list[Prefix]:
        """The prefixes that must hit: one per block until a miss, except the last token's block."""
        prefixes = []
        for end in range(self.block_size, len(tokens), self.block_size):
            prefix = tuple(tokens[:end])
            if prefix not in self.findable:
                break
            prefixes.append(prefix)
        return prefixes

    def _verify_return_value(self, plan: ExpectedAllocation, fits: object) -> None:
        should_fit = plan.cost <= plan.num_free
        # A prefix cache may find more than `findable` has, and so need fewer free blocks.
        # verify_slots catches a hit on the wrong block.
        may_find_more = self.has_prefix_cache and not plan.old_table
        if fits is should_fit or (fits is True and may_find_more):
            return
        reason = f"it needs {plan.cost} of the free blocks and there are {plan.num_free}"
        raise Mismatch(f"{should_fit}, as {reason}", self.case.show(fits))

    def _verify_hits(self, name: str, plan: ExpectedAllocation) -> None:
        """After a first allocation, num_computed must count the tokens found in the cache."""
        seq = self.seqs[name]
        what = f"{name}.num_computed"
        computed = seq.num_computed
        if not self.has_prefix_cache:
            self.case.expect_equal(what, computed, 0)
        if computed >= len(seq.tokens):
            raise Mismatch(f"{name}'s last token left to compute", f"{what} = {computed}")
        least = len(plan.hits) * self.block_size
        if computed < least:
            expected = f"{what} to be {least}, with the blocks {plan.hits} from the prefix cache"
            if 0 in plan.hits:
                expected += ". Block 0 is a block too, though Python takes 0 for false"
            raise Mismatch(expected, computed)
        expect(computed % self.block_size == 0, f"{what} to count whole blocks", computed)

    def _verify_copies(
        self, name: str, plan: ExpectedAllocation, copies: list[tuple[int, int]]
    ) -> None:
        """Shared blocks that the sequence will write in must be copied, and all others kept."""
        expected_copies = []
        for old, new in zip(plan.old_table, self.seqs[name].block_table, strict=False):
            if old in plan.to_copy:
                expected = f"{name} to get a copy of block {old}, which it shares and will write in"
                expect(new != old, expected, "the same block")
                expected_copies.append((old, new))
            else:
                expect(new == old, f"{name} to keep block {old}", f"block {new} in its place")
        if self.has_ref_counts:
            self.case.expect_equal("the calls of on_copy(source, target)", copies, expected_copies)

    def _forget_taken_blocks(self, name: str, plan: ExpectedAllocation) -> None:
        """A newly taken block will be overwritten, so its old prefix need no longer be found."""
        seq = self.seqs[name]
        for block in seq.block_table[seq.num_computed // self.block_size :]:
            if block not in plan.old_table and block in self.published:
                self.findable.discard(self.published.pop(block))
