{{- range $name, $overrides := .Values.pools }}
{{- $settings := mergeOverwrite (deepCopy $.Values) (deepCopy $.Values.poolDefaults) (deepCopy $overrides) }}
{{- include "leasehold.validatePool" (list $ (print "pools." $name) $settings) }}
{{- $component := print "pool-" $name }}
{{- $object := dict "root" $ "component" $component }}
{{- $pool := $settings.pool | default $name }}

{{- /* A process above its share is drained, because the kernel would kill every process of the container. */}}
{{- $processMi := div (sub $settings.memoryMi 128) $settings.processes.max }}
{{- /* With exec, --max-memory-mb measures the program alone, and not the Node.js process that holds its leases. */}}
{{- $maxMemoryMi := sub $processMi (ternary 0 96 (empty $settings.exec)) }}
{{- $args := list "run"
  (print "--pool=" $pool)
  (print "--min=" (int $settings.processes.min))
  (print "--max=" (int $settings.processes.max))
  (print "--max-memory-mb=" $maxMemoryMi)
  (print "--shutdown-deadline=" (int $settings.shutdownDeadlineSeconds) "s")
  (print "--kill-grace=" (int $settings.killGraceSeconds) "s")
  (print "--health-host=" $.Values.listenAddress)
  (print "--health-port=" (int $settings.port))
}}
{{- with $settings.poolKey }}
  {{- $args = append $args (print "--pool-key=" .) }}
{{- end }}
{{- range $flag, $secret := dict "member-credentials" $settings.memberCredentialsSecret "values" $settings.startupValuesSecret }}
  {{- if $secret }}
    {{- $args = append $args (printf "--%s=/etc/leasehold/%s/%s" $flag $secret.name $secret.key) }}
    {{- $_ := set $settings "secretFiles" (append $settings.secretFiles $secret.name) }}
  {{- end }}
{{- end }}
{{- if $settings.startupValuesSecret }}
  {{- /* A process with startup values inherits only the variables that are named. */}}
  {{- range concat (keys $settings.env) (keys $settings.secretEnv) | sortAlpha }}
    {{- if not (hasPrefix "LEASEHOLD_" .) }}
      {{- $args = append $args (print "--env=" .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $code := ternary (list "--" $settings.module) (list (print "--exec=" $settings.exec)) (empty $settings.exec) }}
{{- $args = concat $args $settings.args $code }}

{{- /* After the kills, the supervisor takes up to 3 s to notify the controller. */}}
{{- $graceSeconds := add $settings.shutdownDeadlineSeconds $settings.killGraceSeconds 5 }}
{{- $pod := dict "settings" $settings "args" $args "heapMi" (div (mul $processMi 3) 4) "graceSeconds" $graceSeconds }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "leasehold.metadata" $object | nindent 2 }}
spec:
  {{- if not $settings.autoscaling.enabled }}
  replicas: {{ int $settings.replicas }}
  {{- end }}
  minReadySeconds: 5
  strategy:
    {{- if and $settings.poolKey $settings.startupValuesSecret }}
    {{- /* Beside the old pods, a pod with new startup values under the same key would get pool_key_conflict. */}}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
    {{- end }}
  selector:
    matchLabels: {{- include "leasehold.selectorLabels" (list $ $component) | nindent 6 }}
  template: {{- include "leasehold.podTemplate" (merge $pod $object) | nindent 4 }}
---
{{ include "leasehold.disruptionBudget" (merge (dict "maxUnavailable" $settings.maxUnavailable) $object) }}
{{- if $.Values.metrics.enabled }}
---
{{ include "leasehold.podMonitor" $object }}
{{- end }}
{{- with $settings.autoscaling }}
{{- if .enabled }}
{{- $job := $.Values.metrics.controllerJob | default (include "leasehold.job" (list $ "controller")) }}
{{- $poolLabels := printf "job=%q,pool=%q" $job $pool }}
{{- $keyLabels := printf "%s,pool_key=%q" $poolLabels $settings.poolKey }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "leasehold.metadata" $object | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "leasehold.name" (list $ $component) }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  pollingInterval: 15
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ quote .prometheusUrl }}
        query: {{ printf `max(leasehold_runnable_executions{%s}) + max(leasehold_busy_members{%s}) or 0 * max(leasehold_pool_role{%s,role="leader"})` $keyLabels $keyLabels $poolLabels | quote }}
        threshold: {{ mul $settings.processes.max .slots | quote }}
        ignoreNullValues: "false"
        {{- with .authModes }}
        authModes: {{ quote . }}
        {{- end }}
      {{- with .authentication }}
      authenticationRef: { name: {{ quote . }} }
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
