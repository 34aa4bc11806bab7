# GitHub hosts these runners, but actionlint 1.7.12 does not list them.
self-hosted-runner:
  labels: [ubuntu-26.04, ubuntu-26.04-arm]
