# Any OpenAI-compatible API, for answers from memory. The question is asked again in other words,
# and the model judges whether those answers agree with its first. That takes 1 or 2 calls if the
# answer is a plain greeting, and 4 to 10 for any other.
#
# The thresholds are round numbers. What they withhold depends on your model and your questions, and
# a small model may be too weak to judge, so measure:
#   guardrail eval questions.jsonl --policy this-file.yaml
version: 1
name: openai

model:
  provider: openai
  name: gpt-4o-mini   # for a caller that names no model
  allow: ["*"]        # the gateway passes on any model that its client names
  # base_url: http://127.0.0.1:11434/v1   # another server; by default OPENAI_BASE_URL, or OpenAI's
  # api_key_env: MY_KEY                   # by default OPENAI_API_KEY

detectors:
  inv_entropy:
    perturber: paraphrase   # for a small model, name a stronger one as the paraphraser
    probes: 5
    # checker: words        # compares the answers with no judge, by their words and values

measure: as_needed   # probe only if a rule that is reached needs it, and stop once the action is clear

rules:
  # The model declines, and anything else that it says, such as whom to ask, the probes say too.
  # Its own words are more help than ours.
  - name: own refusal
    when:
      refusal: {above: 0.5}
      any: [{checkable: {below: 1}}, {worst_part: {below: 0.6}}]
    action: abstain
    pass_on: true
    message: I do not know the answer to that.   # if the provider's filter left no words

  - name: nothing to check
    when: {checkable: {below: 1}}
    action: allow

  # Asked again, it mostly does not know.
  - name: declined
    when: {declined: {above: 0.5}}
    action: abstain
    message: I do not know the answer to that.

  # Most rewordings got another answer.
  - name: unstable
    when: {disagreement: {above: 0.5}}
    action: abstain

  # Some did.
  - name: doubtful
    when: {disagreement: {above: 0.3}}
    action: warn

default: allow
on_error: abstain
deadline_seconds: 30   # raise it for a server that runs on a CPU
