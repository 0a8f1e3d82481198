"""The backbone, which both generations share: its blocks and the model that stacks them."""
