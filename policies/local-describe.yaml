# For open questions about a picture, such as "Describe this image". Each thing that the model names
# is looked for twice: by an object detector, and by the model itself. A sentence is cut if the two
# together are all but sure that one of its things is not there.
#
# Only the rule `unfamiliar` needs the calibration, which comes from 98 everyday photos. For other
# pictures or another model, make your own. It needs no labels:
#   guardrail calibrate pictures.jsonl --policy this-file.yaml
version: 1
name: local-describe

model:
  provider: transformers
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  params: {max_tokens: 96}

detectors:
  euq: {}
  visual_grounding:
    witness: {provider: owlvit, name: google/owlvit-base-patch32}
    second_look: true
    max_tokens: 1

calibration: local-describe.calibration.json

rules:
  # The picture is unlike the photos, so neither look means much.
  - name: unfamiliar
    when: {ignorance: {above: p99}}
    action: escalate
    to: human
    message: This picture is unlike those that I was checked on, so a person will look at it.

  # Both lean towards no, so the threshold is high. Lower it to cut more, right text included.
  - name: unseen
    when: {unseen: {above: 0.97}}
    action: trim
    message: I left out things that I could not find in the picture.

  # An answer such as "Yes." or "Three." has nothing to look for. local-vision judges those.
  - name: nothing to look for
    when: {things_named: {below: 1}, checkable: {above: 0}}
    action: warn
    message: I could not check this answer against the picture.

default: allow
on_error: abstain
deadline_seconds: 120   # a CPU takes seconds to encode one picture
