# See docs/guides/kubernetes.md. No value holds a secret: each names a Secret in the release's namespace.

# The brokers, separated by commas, without credentials.
natsUrl: nats://nats:4222
# Use "::" in an IPv6 cluster.
listenAddress: 0.0.0.0

# Pod settings. `controller`, `poolDefaults` and each pool can override them. Maps are merged, and lists are replaced.

# The image that the Dockerfile builds, or one based on it. Default: leasehold:<appVersion>.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []
# A Secret whose keys are the variables with the broker's credentials, such as LEASEHOLD_NATS_NKEY.
natsSecret: ""
# Variables, as NAME: "text".
env: {}
# Variables from Secrets, as NAME: { name: SECRET, key: KEY }.
secretEnv: {}
# Secrets to mount at /etc/leasehold/<name>, such as certificates.
secretFiles: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
# The user of the image. Set a field to null where the cluster assigns it.
podSecurityContext:
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
serviceAccountName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Default: spread over nodes where possible.
topologySpreadConstraints: []

controller:
  # false installs only pools, for the controllers of another release.
  enabled: true
  replicas: 2
  port: 8470
  ledger:
    # Holds a postgres:// or kurrentdb:// URL.
    urlSecret: { name: leasehold, key: ledger-url }
    # true keeps the ledger on the controller's volume instead, and needs `replicas: 1`.
    sqlite: false
  # Holds the operators' token, which also signs every other HTTP token.
  httpTokenSecret: { name: leasehold, key: http-token }
  # none, events (--relay) or payloads (--relay-payloads).
  relay: none
  # The memory request and limit. The heap gets half.
  memoryMi: 2048
  # A request. There is no limit, because throttling delays heartbeats.
  cpu: "1"
  storage:
    # false uses an emptyDir, so each new pod rebuilds its projections from the ledger.
    persistent: true
    size: 10Gi
    # Default: the cluster's.
    className: ""

# One Deployment of `leasehold run` for each entry. An entry has `module` or `exec`, and any field of `poolDefaults`.
#   etl: { module: /app/sync.mjs }
#   reports: { exec: python3 /app/worker.py, replicas: 3 }
pools: {}

poolDefaults:
  # The pool's name. Default: the entry's name.
  pool: ""
  poolKey: ""
  # Ignored with autoscaling.
  replicas: 2
  # Processes in each pod.
  processes: { min: 1, max: 4 }
  # The memory request and limit. The supervisor gets 128 MiB, and `processes.max` processes share the rest.
  memoryMi: 2048
  cpu: "1"
  # The pod's grace period is the sum of these two, plus 5 s.
  shutdownDeadlineSeconds: 20
  killGraceSeconds: 5
  # Pods that voluntary evictions may remove at once, as a number or a percentage.
  maxUnavailable: 1
  # Holds an env file with the processes' broker credentials (--member-credentials), as { name: SECRET, key: KEY }.
  memberCredentialsSecret: {}
  # Holds the startup values as JSON (--values), as { name: SECRET, key: KEY }.
  startupValuesSecret: {}
  # Further flags of `leasehold run`, such as --max-leases=1.
  args: []
  # Serves the probes and /metrics.
  port: 8080
  # Needs KEDA, and a Prometheus that scrapes the controllers.
  autoscaling:
    enabled: false
    prometheusUrl: ""
    # The name of a TriggerAuthentication, and its modes, such as "bearer".
    authentication: ""
    authModes: ""
    minReplicas: 1
    maxReplicas: 10
    # Members in each process: the module's `slots`.
    slots: 1

metrics:
  # PodMonitors, for the Prometheus Operator.
  enabled: false
  # Holds the output of `leasehold token --scope metrics`.
  tokenSecret: { name: leasehold-metrics, key: token }
  interval: 15s
  # A PrometheusRule with files/alerts.yaml. The rules cover every release, so enable it in one.
  alerts: false
  # The labels by which Prometheus selects PodMonitors and rules.
  labels: {}
  # The controllers' `job` label, for autoscaling. Default: that of this release's PodMonitor.
  controllerJob: ""
