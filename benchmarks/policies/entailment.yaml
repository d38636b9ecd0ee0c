# Inv-Entropy and the baselines that were published with an entailment model. Few probes: it is slow.
detectors:
  inv_entropy: {probes: 3, checker: words, similarity: entailment}
  semantic_entropy: {perturber: resample, similarity: entailment}
  degree_matrix: {perturber: resample, similarity: entailment}
  luq: {perturber: resample, similarity: entailment}
  kernel_entropy: {perturber: resample, similarity: entailment}
deadline_seconds: 600
