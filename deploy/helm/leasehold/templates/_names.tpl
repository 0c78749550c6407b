{{/*
The name of an object. Takes (list $ suffix). It starts with a letter and has no dot, as a Service needs, and has at
most 52 characters, as a StatefulSet needs for its revision label. A digest keeps shortened names distinct.
*/}}
{{- define "leasehold.name" -}}
{{- $release := (first .).Release.Name -}}
{{- $name := printf "%s%s-%s" (ternary "" "leasehold-" (hasPrefix "leasehold" $release)) $release (last .) -}}
{{- if or (gt (len $name) 52) (contains "." $name) -}}
{{- printf "%s-%s" ($name | replace "." "-" | trunc 43) (sha256sum $name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{/* Takes (list $ component). These labels never change, since selectors are immutable. */}}
{{- define "leasehold.selectorLabels" -}}
app.kubernetes.io/name: leasehold
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end -}}

{{/* Takes a dict with `root` and `component`, and optionally `labels` and the `suffix` of the name. */}}
{{- define "leasehold.metadata" -}}
name: {{ include "leasehold.name" (list .root (.suffix | default .component)) }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- $labels := include "leasehold.selectorLabels" (list .root .component) | fromYaml }}
  {{- $_ := set $labels "app.kubernetes.io/managed-by" .root.Release.Service }}
  {{- toYaml (merge $labels (.labels | default dict)) | nindent 2 }}
{{- end -}}

{{/* Prometheus's `job` label. Takes (list $ component). The alert rules match its prefix. */}}
{{- define "leasehold.job" -}}
{{- printf "leasehold/%s/%s/%s" (first .).Release.Namespace (first .).Release.Name (last .) -}}
{{- end -}}
