name: Bug report
description: Something fails, gives a wrong reply, or is much slower than `ds4mlx plan` projects.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened?
      description: Give the command or the code, what you expected, and the whole message that you got.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `ds4mlx doctor`
      description: It needs no model. It holds versions and facts about your Mac, and none of your text or folders.
      render: text
    validations:
      required: true
  - type: textarea
    id: doctor-model
    attributes:
      label: The output of `ds4mlx doctor MODEL`
      description: >-
        For wrong replies, crashes or slowness with a downloaded model. Use the flags that you load it with.
        If the trouble comes only after a while, add `--soak 30`.
      render: text
  - type: input
    id: model
    attributes:
      label: Which model, and on which disk?
      placeholder: DeepSeek-V4.1-Flash as released, on a Thunderbolt SSD
