// sqrt(softplus(logit)). The precise functions, because the result decides a top-k.
METAL_FUNC float affinity(float logit) {
  const float small = precise::exp(-abs(logit)), sum = 1.0f + small;
  const float excess = sum == 1.0f ? small : precise::log(sum) * (small / (sum - 1.0f));  // log1p(small)
  return precise::sqrt(max(logit, 0.0f) + excess);
}

// From a chosen expert's affinity to its weight, given the total over the chosen.
METAL_FUNC float weight_factor(float total) { return CHOSEN > 1 ? SCALE / (total + 1e-20f) : SCALE; }
