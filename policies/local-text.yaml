# A small language model on this machine, judged by EUQ at no extra call.
#
# The calibration and the rates below come from 240 questions on science and general knowledge,
# of which the model gets 70% wrong. Each rate was measured on questions that were not fitted to.
# The signals are weak on a model this small, so check what is allowed. No rule reads ignorance,
# which is at chance on text. For other questions or models, make your own calibration:
#   guardrail calibrate questions.jsonl --policy this-file.yaml
version: 1
name: local-text

model:
  provider: transformers
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  params: {max_tokens: 64}

detectors:
  euq: {}

calibration: local-text.calibration.json

rules:
  # High conflict: the model is torn between words. It fired on 25%; 83% of those were wrong.
  - name: conflicted
    when: {conflict: {above: p75}}
    action: abstain

  # The model would hardly have said this. It is for guard.check and sampled drafts, and never
  # fired on the model's own first choice.
  - name: improbable
    when: {surprise: {above: 0.9}}
    action: abstain

  # All the signals together. It fired on a further 29%; 79% of those were wrong.
  - name: risky
    when: {risk: {above: p50}}
    action: abstain

default: allow   # 46% of answers; 56% of those were wrong
on_error: abstain
deadline_seconds: 120
