{{- if .Values.controller.enabled }}
{{- $settings := mergeOverwrite (deepCopy .Values) (deepCopy .Values.controller) }}
{{- include "leasehold.validateController" $settings }}
{{- $object := dict "root" $ "component" "controller" }}
{{- $selector := include "leasehold.selectorLabels" (list $ "controller") }}
{{- $isSqlite := $settings.ledger.sqlite }}

{{- $args := list "serve" (print "--host=" .Values.listenAddress) (print "--port=" (int $settings.port)) }}
{{- with get (dict "events" "--relay" "payloads" "--relay-payloads") $settings.relay }}
  {{- $args = append $args . }}
{{- end }}
{{- $_ := set $settings.env "LEASEHOLD_DATA" "/data" }}
{{- $_ := set $settings.secretEnv "LEASEHOLD_HTTP_TOKEN" $settings.httpTokenSecret }}
{{- if not $isSqlite }}
  {{- $_ := set $settings.secretEnv "LEASEHOLD_LEDGER" $settings.ledger.urlSecret }}
{{- end }}
{{- $_ := set $settings "volumeMounts" (append $settings.volumeMounts (dict "name" "data" "mountPath" "/data")) }}
{{- if not $settings.storage.persistent }}
  {{- $_ := set $settings "volumes" (append $settings.volumes (dict "name" "data" "emptyDir" dict)) }}
{{- end }}

{{- /* The Service needs a few seconds to stop routing to a pod. A controller then needs up to 30 s to stop. */}}
{{- $preStopSeconds := 5 }}
{{- $container := dict "lifecycle" (dict "preStop" (dict "sleep" (dict "seconds" $preStopSeconds))) }}
{{- /* It is read-only, so a `urlSecret` that holds no URL fails, instead of naming one SQLite file for each pod. */}}
{{- $_ := set $container "workingDir" "/" }}
{{- $pod := dict "settings" $settings "args" $args "container" $container "heapMi" (div $settings.memoryMi 2) "graceSeconds" (add $preStopSeconds 30) }}
{{- /* A corrupt pool fails plain /readyz on every controller, which would empty the Service for the other pools. */}}
{{- $_ := set $pod "readinessPath" "/readyz?scope=controller" }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "leasehold.metadata" $object | nindent 2 }}
spec:
  replicas: {{ int $settings.replicas }}
  serviceName: {{ include "leasehold.name" (list $ "headless") }}
  {{- /* No pod waits for a lower ordinal to start. Updates still replace one pod at a time. */}}
  podManagementPolicy: Parallel
  minReadySeconds: 5
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template: {{- include "leasehold.podTemplate" (merge $pod $object) | nindent 4 }}
  {{- if $settings.storage.persistent }}
  {{- /* No erasure reaches the projections on a volume without a controller, so only a ledger's volume is retained. */}}
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: {{ ternary "Retain" "Delete" $isSqlite }}
    whenScaled: {{ ternary "Retain" "Delete" $isSqlite }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $settings.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote $settings.storage.size }} }
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "leasehold.metadata" $object | nindent 2 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - { name: http, port: {{ int $settings.port }}, targetPort: http }
---
apiVersion: v1
kind: Service
metadata: {{- include "leasehold.metadata" (merge (dict "suffix" "headless") $object) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- $selector | nindent 4 }}
  ports:
    - { name: http, port: {{ int $settings.port }}, targetPort: http }
---
{{ include "leasehold.disruptionBudget" (merge (dict "maxUnavailable" 1) $object) }}
{{- if .Values.metrics.enabled }}
---
{{ include "leasehold.podMonitor" (merge (dict "tokenSecret" .Values.metrics.tokenSecret) $object) }}
{{- end }}
{{- end }}
