# For answers drawn from passages or tool results. Each sentence is checked against what the model
# was shown, and those that are not supported are cut. That check makes no call. Only a
# request that has no context at all is probed.
#
# Supported does not mean true: a wrong passage supports a wrong answer.
#
# Measured on RAGTruth (Niu et al., 2024), cross-validated, the first rule fires on:
#   answers to questions   6% of the right ones, and 54% of the wrong ones
#   summaries              9%, and 31%
#   text from JSON        25%, and 71%
# A lower threshold cuts more of both. Yours will differ, so measure:
#   guardrail eval rows.jsonl --policy this-file.yaml
version: 1
name: rag

model:
  provider: openai
  name: gpt-4o-mini
  # base_url: http://127.0.0.1:11434/v1   # another server; by default OPENAI_BASE_URL, or OpenAI's
  # api_key_env: MY_KEY                   # by default OPENAI_API_KEY

detectors:
  grounding:
    checker: words   # entailment or model also see through paraphrase; model knows any language
  inv_entropy:
    perturber: reframe   # it needs no call, and so works around a chain too; paraphrase varies more
    probes: 5

measure: as_needed   # a detector runs only if a rule that is reached needs it

rules:
  # A search that found nothing counts as a context, so no answer to it is supported.
  - name: unsupported
    when: {has_context: {above: 0.5}, unsupported: {above: 0.5}}
    action: trim

  # The model says that its sources do not tell. Its own words are more help than ours.
  - name: own refusal
    when:
      refusal: {above: 0.5}
      any: [{has_context: {above: 0.5}}, {checkable: {below: 1}}, {worst_part: {below: 0.6}}]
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

default: allow
on_error: abstain
