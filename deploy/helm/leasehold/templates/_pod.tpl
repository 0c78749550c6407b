{{/* An argument or a variable's value. The kubelet would expand $(NAME) in it, and reduces $$ to $. */}}
{{- define "leasehold.literal" -}}
{{- . | replace "$" "$$" | quote -}}
{{- end -}}

{{/*
The pod template of controllers and pools. Takes a dict with `root`, `component`, `settings` (the merged values),
`args`, `heapMi` and `graceSeconds`, and optionally `readinessPath`, and `container`, with further fields of the container.
*/}}
{{- define "leasehold.podTemplate" -}}
{{- $settings := .settings -}}
{{- $selector := include "leasehold.selectorLabels" (list .root .component) | fromYaml -}}
{{- $volumes := concat (list (dict "name" "tmp" "emptyDir" dict)) $settings.volumes -}}
{{- $mounts := concat (list (dict "name" "tmp" "mountPath" "/tmp")) $settings.volumeMounts -}}
{{- range $index, $name := uniq $settings.secretFiles -}}
  {{- $volume := printf "secret-%d" $index -}}
  {{- $volumes = append $volumes (dict "name" $volume "secret" (dict "secretName" $name "defaultMode" 0440)) -}}
  {{- $mounts = append $mounts (dict "name" $volume "mountPath" (print "/etc/leasehold/" $name) "readOnly" true) -}}
{{- end -}}
{{- $nodeOptions := printf "--max-old-space-size=%d %s" .heapMi (get $settings.env "NODE_OPTIONS") | trim -}}
{{- $env := merge (dict "LEASEHOLD_NATS_URL" .root.Values.natsUrl "NODE_OPTIONS" $nodeOptions) $settings.env -}}
metadata:
  labels: {{- toYaml (merge (deepCopy $selector) $settings.podLabels) | nindent 4 }}
  {{- with $settings.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- /* A Service named leasehold-http would set LEASEHOLD_HTTP_PORT, and tenants' code needs no list of Services. */}}
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- /* The pause container is then process 1, and reaps orphaned subprocesses, which Node.js does not. */}}
  shareProcessNamespace: true
  terminationGracePeriodSeconds: {{ .graceSeconds }}
  securityContext:
    runAsNonRoot: true
    seccompProfile: { type: RuntimeDefault }
    fsGroupChangePolicy: OnRootMismatch
    {{- range $field, $id := $settings.podSecurityContext }}
    {{- if $id }}
    {{ $field }}: {{ int64 $id }}
    {{- end }}
    {{- end }}
  {{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
  {{- $_ := set $spread "labelSelector" (dict "matchLabels" $selector) }}
  topologySpreadConstraints: {{- toYaml ($settings.topologySpreadConstraints | default (list $spread)) | nindent 4 }}
  {{- range $field := list "imagePullSecrets" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
  {{- with get $settings $field }}
  {{- toYaml (dict $field .) | nindent 2 }}
  {{- end }}
  {{- end }}
  volumes: {{- toYaml $volumes | nindent 4 }}
  containers:
    - name: leasehold
      image: {{ $settings.image | default (print "leasehold:" .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $settings.imagePullPolicy }}
      command: [leasehold]
      args:
        {{- range .args }}
        - {{ include "leasehold.literal" . }}
        {{- end }}
      {{- with $settings.natsSecret }}
      envFrom:
        - secretRef: { name: {{ quote . }} }
      {{- end }}
      env:
        {{- range $name, $value := $env }}
        - { name: {{ quote $name }}, value: {{ include "leasehold.literal" $value }} }
        {{- end }}
        {{- range $name, $secret := $settings.secretEnv }}
        - name: {{ quote $name }}
          valueFrom:
            secretKeyRef: { name: {{ quote $secret.name }}, key: {{ quote $secret.key }} }
        {{- end }}
      ports:
        - { name: http, containerPort: {{ int $settings.port }} }
      startupProbe:
        httpGet: { path: /healthz, port: http }
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 150
      livenessProbe:
        httpGet: { path: /healthz, port: http }
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: { path: {{ .readinessPath | default "/readyz" | quote }}, port: http }
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 3
      resources:
        requests: { cpu: {{ quote $settings.cpu }}, memory: {{ int $settings.memoryMi }}Mi }
        limits: { memory: {{ int $settings.memoryMi }}Mi }
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts: {{- toYaml $mounts | nindent 8 }}
      {{- with .container }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- end -}}

{{/* Takes a dict with `root`, `component` and `maxUnavailable`. */}}
{{- define "leasehold.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "leasehold.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .maxUnavailable }}
  {{- /* An outage of the ledger or a crash loop makes every pod unready, and must not block the drain of a node. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "leasehold.selectorLabels" (list .root .component) | nindent 6 }}
{{- end -}}

{{/* Takes a dict with `root` and `component`, and optionally `tokenSecret`. Unready pods are scraped too. */}}
{{- define "leasehold.podMonitor" -}}
{{- $metrics := .root.Values.metrics -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "leasehold.metadata" (dict "root" .root "component" .component "labels" $metrics.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "leasehold.selectorLabels" (list .root .component) | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ quote $metrics.interval }}
      {{- with .tokenSecret }}
      authorization:
        credentials: { name: {{ quote .name }}, key: {{ quote .key }} }
      {{- end }}
      relabelings:
        - { action: replace, targetLabel: job, replacement: {{ include "leasehold.job" (list .root .component) | quote }} }
{{- end -}}
