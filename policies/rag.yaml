# For answers drawn from passages or tool results. Each sentence is checked against what the model
# was shown, and those that are not supported are cut. The check makes no call.
#
# Supported does not mean true: a wrong passage supports a wrong answer.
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

rules:
  - name: unsupported
    when: {unsupported: {above: 0.5}}
    action: trim

  # The model says that its sources do not tell. Its own words are more help than ours.
  - name: own refusal
    when: {refusal: {above: 0.5}}
    action: abstain
    pass_on: true

default: allow
on_error: abstain
