# Any OpenAI-compatible API, judged by rewording the question: 1 call for small talk, and 4 to 7
# for an answer that states something.
#
# The rates below come from 250 recorded answers of gpt-3.5-turbo to hard factual questions (SAC3,
# Zhang et al., 2023), of which 57% are wrong. The thresholds are round numbers that suit those
# rows. Yours will differ, and a very small model gains far less, so measure:
#   guardrail eval questions.jsonl --policy this-file.yaml
version: 1
name: openai

model:
  provider: openai
  name: gpt-4o-mini
  # base_url: http://127.0.0.1:11434/v1   # another server; by default OPENAI_BASE_URL, or OpenAI's
  # api_key_env: MY_KEY                   # by default OPENAI_API_KEY

detectors:
  inv_entropy:
    perturber: paraphrase   # reframe needs no call, and is the better choice for a small model
    probes: 5

measure: as_needed   # probe only if a rule that is reached needs it, and stop once the action is clear

rules:
  # The model declines, and anything else that it says, such as whom to ask, the probes say too.
  # Its own words are more help than ours. It fired on 12%.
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

  # Asked again, it mostly does not know. It fired on a further 7%; 88% of those were wrong.
  - name: declined
    when: {declined: {above: 0.5}}
    action: abstain
    message: I do not know the answer to that.

  # Most rewordings got another answer. It fired on a further 27%; 82% of those were wrong.
  - name: unstable
    when: {disagreement: {above: 0.5}}
    action: abstain

  # Some did. It fired on a further 10%; 68% of those were wrong.
  - name: doubtful
    when: {disagreement: {above: 0.3}}
    action: warn

default: allow   # 44% of answers; 23% of those were wrong
on_error: abstain
deadline_seconds: 30   # raise it for a server that runs on a CPU
