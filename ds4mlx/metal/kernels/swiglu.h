// The activation of every expert.

METAL_FUNC float clamped_swiglu(float gate, float up) {
  gate = metal::min(gate, LIMIT);
  return gate / (1.0f + metal::precise::exp(-gate)) * metal::clamp(up, -LIMIT, LIMIT);
}
