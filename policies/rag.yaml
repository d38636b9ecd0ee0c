# For answers drawn from passages or tool results. The model that wrote the answer judges each
# sentence against what it was shown, in one more call, and rewrites those that are not supported.
# The mended answer is checked again before it goes out. Tool calls are checked before they run.
# A request is probed only if that call finds no facts in it, as with a lone question.
#
# Supported does not mean true: a wrong passage supports a wrong answer. And a small model may be
# too weak to judge, so measure yours:
#   guardrail eval rows.jsonl --policy this-file.yaml
version: 1
name: rag

model:
  provider: openai
  name: gpt-4o-mini   # for a caller that names no model
  allow: ["*"]        # the gateway passes on any model that its client names
  # base_url: http://127.0.0.1:11434/v1   # another server; by default OPENAI_BASE_URL, or OpenAI's
  # api_key_env: MY_KEY                   # by default OPENAI_API_KEY

detectors:
  # For another judge: {checker: {name: model, model: {provider: openai, name: gpt-4.1}}}
  # For a check that stays on this machine: {checker: entailment}, here and under inv_entropy
  grounding: {}
  inv_entropy:
    perturber: reframe   # it needs no call, and so works around a chain too; paraphrase varies more
    probes: 5

measure: as_needed   # a detector runs only if a rule that is reached needs it

rules:
  # A search that found nothing counts as a context, so no answer to it is supported.
  - name: unsupported
    when: {has_context: {above: 0.5}, unsupported: {above: 0.5}}
    action: revise   # trim only cuts

  # The model says that its sources do not tell. Its own words are more help than ours.
  - name: own refusal
    when:
      refusal: {above: 0.5}
      any: [{checkable: {below: 1}}, {has_context: {below: 0.5}, worst_part: {below: 0.6}}]
    action: abstain
    pass_on: true

  - name: nothing to check
    when: {checkable: {below: 1}}
    action: allow

  # With no context, the model answered from memory, so it is asked again in other words.
  - name: unstable
    when: {has_context: {below: 0.5}, disagreement: {above: 0.5}}
    action: abstain

  - name: doubtful
    when: {has_context: {below: 0.5}, disagreement: {above: 0.3}}
    action: warn

on_tool_call: check
unchecked_tools: []   # harmless ones, such as ["search_*"], need no call to the judge
skip_tools_without_judge: true   # a local checker would stop too many right calls

default: allow
on_error: abstain
