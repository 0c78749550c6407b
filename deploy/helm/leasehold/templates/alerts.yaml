{{- if .Values.metrics.alerts }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "leasehold.metadata" (dict "root" $ "component" "alerts" "labels" .Values.metrics.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
