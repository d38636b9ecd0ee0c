# The methods that were published with a neural similarity. It rescores what paper.yaml recorded.
version: 1
name: published
detectors:
  inv_entropy:
    perturber: reframe
    probes: 3
    checker: words
    similarity: embedding
    input_similarity: embedding
  semantic_entropy: {perturber: resample, similarity: entailment}
  degree_matrix: {perturber: resample, similarity: entailment}
  luq: {perturber: resample, similarity: entailment}
  kernel_entropy: {perturber: resample, similarity: entailment}
rules:
  - {name: split, when: {luq: {above: 0.5}}, action: abstain}
deadline_seconds: 600
