version: 1
detectors:
  grounding:
    checker:
      name: entailment
      model: cross-encoder/nli-deberta-v3-xsmall
      device: cpu
      suspects: 4
      languages: [en]
rules:
  - {name: unsupported, when: {unsupported: {above: 0.5}}, action: trim}
  - {name: risky, when: {risk: {above: p90}}, action: warn}
calibration: entailment.calibration.json
