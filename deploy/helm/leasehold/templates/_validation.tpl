{{/* The checks that compare values, or whose reason values.schema.json could not state. */}}

{{/* Takes (list path settings), with the merged values of the controller or of a pool. */}}
{{- define "leasehold.validatePod" -}}
{{- $path := first . -}}
{{- $settings := last . -}}
{{- if contains "@" $settings.natsUrl -}}
  {{- fail "natsUrl must not have credentials, which would appear in the manifest; use natsSecret" -}}
{{- end -}}
{{- range $name := concat (keys $settings.env) (keys $settings.secretEnv) -}}
  {{- if regexMatch "^LEASEHOLD_(LEDGER|HTTP_TOKEN|NATS_URL|DATA)$" $name -}}
    {{- fail (printf "%s: the chart sets %s; use controller.ledger, controller.httpTokenSecret or natsUrl" $path $name) -}}
  {{- end -}}
{{- end -}}
{{- range $name := keys $settings.env -}}
  {{- if regexMatch "^(LEASEHOLD_NATS_(TOKEN|PASSWORD|NKEY)|PGPASSWORD)$" $name -}}
    {{- fail (printf "%s: env.%s would put a secret in the manifest; use natsSecret or secretEnv" $path $name) -}}
  {{- end -}}
  {{- if hasKey $settings.secretEnv $name -}}
    {{- fail (printf "%s: %s is in both env and secretEnv" $path $name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes the merged values of the controller. */}}
{{- define "leasehold.validateController" -}}
{{- include "leasehold.validatePod" (list "controller" .) -}}
{{- if and .ledger.sqlite (gt (int .replicas) 1) -}}
  {{- fail (printf "controller.replicas (%d) must be 1 with controller.ledger.sqlite, because each pod would have its own ledger; for standbys, use PostgreSQL or KurrentDB" (int .replicas)) -}}
{{- end -}}
{{- if and .ledger.sqlite (not .storage.persistent) -}}
  {{- fail "controller.storage.persistent must be true with controller.ledger.sqlite, or the ledger would be deleted with its pod" -}}
{{- end -}}
{{- end -}}

{{/* Takes (list $ path settings), with the merged values of a pool. */}}
{{- define "leasehold.validatePool" -}}
{{- $values := (first .).Values -}}
{{- $path := index . 1 -}}
{{- include "leasehold.validatePod" (rest .) -}}
{{- with last . -}}
{{- if eq (empty .module) (empty .exec) -}}
  {{- fail (printf "%s: specify either module or exec" $path) -}}
{{- end -}}
{{- if gt (int .processes.min) (int .processes.max) -}}
  {{- fail (printf "%s: processes.min (%d) must be at most processes.max (%d)" $path (int .processes.min) (int .processes.max)) -}}
{{- end -}}
{{- $minMemoryMi := add 128 (mul 160 .processes.max) -}}
{{- if lt (int64 .memoryMi) $minMemoryMi -}}
  {{- fail (printf "%s: memoryMi (%d) must be at least %d: 128 for the supervisor, and 160 for each of processes.max (%d)" $path (int .memoryMi) $minMemoryMi (int .processes.max)) -}}
{{- end -}}
{{- range .args -}}
  {{- with regexFind "^--(pool|pool-key|exec|min|max|nats|values|member-credentials|shutdown-deadline|kill-grace|health-port|health-host)(=|$)" . -}}
    {{- fail (printf "%s: args must not have %s, which the chart derives from other values" $path (trimSuffix "=" .)) -}}
  {{- end -}}
{{- end -}}
{{- if .autoscaling.enabled -}}
  {{- if not .autoscaling.prometheusUrl -}}
    {{- fail (printf "%s: autoscaling needs autoscaling.prometheusUrl" $path) -}}
  {{- end -}}
  {{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) -}}
    {{- fail (printf "%s: autoscaling.minReplicas (%d) must be at most autoscaling.maxReplicas (%d)" $path (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas)) -}}
  {{- end -}}
  {{- if and .startupValuesSecret (not .poolKey) -}}
    {{- fail (printf "%s: autoscaling with startupValuesSecret needs poolKey, because the chart cannot derive the key from a Secret" $path) -}}
  {{- end -}}
  {{- if not (or $values.metrics.controllerJob (and $values.metrics.enabled $values.controller.enabled)) -}}
    {{- fail (printf "%s: autoscaling reads the controllers' metrics; set metrics.enabled, or metrics.controllerJob if this release does not scrape them" $path) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
