"""Request fields of OpenAI, vLLM, SGLang and llama.cpp that this server does not implement.

protocol.py ignores unknown fields, because clients send many of their own. The fields listed here
would change the reply, so ignoring them would silently give a wrong answer, and they are refused.
The exception is a *neutral* value, which asks for no change, such as min_tokens=0.
"""

from collections.abc import Mapping

_NEUTRAL_WHEN_EMPTY = """
    allowed_token_ids audio bad_words chat_template custom_logit_processor documents ebnf extra_key
    functions generation_prompt grammar guided_choice guided_grammar guided_json guided_regex
    input_ids json_schema logits_processors logprob_token_ids lora lora_path moderation
    prompt_embeds prompt_logprobs refusal regex repetition_detection response_fields samplers
    session_params stop_regex structural_tag structured_outputs suffix task thinking tool_calls
    tools truncate_prompt_tokens
"""
_NEUTRAL_WHEN_ZERO_OR_FALSE = """
    add_special_tokens continue_final_message dry_multiplier dynatemp_range echo
    include_stop_str_in_output min_tokens mirostat n_indent n_probs no_stop_trim
    post_sampling_probs prefix return_hidden_states return_prompt_token_ids return_token_ids
    return_tokens return_tokens_as_token_ids use_beam_search watermark watermarking xtc_probability
"""
_NEUTRAL_WHEN_ONE_OR_TRUE = """
    add_generation_prompt best_of n_cmpl repeat_penalty skip_special_tokens typical_p
"""

# Each field's neutral values, in addition to null, "" and []. In Python, False == 0 and True == 1.
NEUTRAL_VALUES: dict[str, list[object]] = {
    **{name: [{}] for name in _NEUTRAL_WHEN_EMPTY.split()},
    **{name: [0] for name in _NEUTRAL_WHEN_ZERO_OR_FALSE.split()},
    **{name: [1] for name in _NEUTRAL_WHEN_ONE_OR_TRUE.split()},
    "adaptive_target": [-1],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "n_predict": [-1],
    "reasoning_budget_tokens": [-1],
    "response_format": [{}, {"type": "text"}],
    "t_max_predict_ms": [0, -1],
    "thinking_token_budget": [-1],
    "tool_choice": ["none", "auto"],
    "top_n_sigma": [0, -1],
    "verbosity": ["medium"],
    "web_search_options": [],
}
# Each key is also neutral when it equals the supported field that it maps to.
_SAME_AS = {"best_of": "n", "n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
# Each key is also neutral when the field that it maps to is "none".
_SWITCHED_OFF_BY = {"tools": "tool_choice", "functions": "function_call"}


def is_neutral(name: str, fields: Mapping[str, object]) -> bool:
    """Whether a request with these fields would get the same reply without `name`."""
    value = fields[name]
    if value in (None, "", []) or value in NEUTRAL_VALUES[name]:
        return True
    if name in _SAME_AS:
        return value == fields.get(_SAME_AS[name])
    if name in _SWITCHED_OFF_BY:
        return fields.get(_SWITCHED_OFF_BY[name]) == "none"
    return False
