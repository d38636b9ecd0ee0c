# Every score that needs nothing but a recorded draft, its paraphrases and its resamples.
version: 1
name: recorded
detectors:
  inv_entropy:
    perturber: paraphrase
    probes: 9
    checker: words
    measures: [forward_entropy, wasserstein, kl_divergence, js_divergence, max_p_y]
  semantic_entropy: {perturber: resample}
  lexical_similarity: {perturber: resample}
  degree_matrix: {perturber: resample}
  luq: {perturber: resample}
  kernel_entropy: {perturber: resample}
rules:
  - {name: unstable, when: {disagreement: {above: 0.5}}, action: abstain}
deadline_seconds: 600
