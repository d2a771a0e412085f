{{- define "deltadeck.name" -}}
{{- contains "deltadeck" .Release.Name | ternary .Release.Name (printf "%s-deltadeck" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{/* Cluster-wide objects carry the namespace too, so that two releases never share one. */}}
{{- define "deltadeck.globalName" -}}
{{ include "deltadeck.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{/*
Webhooks run in the order of their configurations' names. Ours must come before EKS's
pod-identity-webhook, which may not run a second time to see the sidecar.
*/}}
{{- define "deltadeck.webhookName" -}}
{{- $name := include "deltadeck.globalName" . }}
{{- hasPrefix "deltadeck" $name | ternary $name (print "deltadeck." $name) }}
{{- end }}

{{/*
Not empty if the replicas have to add their CA to the webhook's bundle. That is so when the chart
makes the certificate and cannot see the cluster, as under `helm template`.
*/}}
{{- define "deltadeck.publishesCa" -}}
{{- if not (or .Values.certificate.certManager (lookup "v1" "Namespace" "" "kube-system")) }}true{{ end }}
{{- end }}

{{- define "deltadeck.selector" -}}
app.kubernetes.io/name: deltadeck
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "deltadeck.labels" -}}
{{ include "deltadeck.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "deltadeck.metadata" -}}
name: {{ include "deltadeck.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "deltadeck.labels" . | nindent 2 }}
{{- end }}

{{- define "deltadeck.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/*
The data of the webhook's Secret, as JSON. It is made once for each rendering, since several
templates need the same certificate. A renewal makes a new CA, whose key is not kept, and trusts
the previous CA too: replicas serve the old certificate until they have been replaced.
*/}}
{{- define "deltadeck.certificate" -}}
{{- if not (hasKey .Values "issued") }}
  {{- $name := include "deltadeck.name" . }}
  {{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
  {{- $horizon := add (now | unixEpoch) (mul .Values.certificate.renewBeforeDays 86400) }}
  {{- if le (get $data "expires" | b64dec | int64) $horizon }}
    {{- $days := int .Values.certificate.days }}
    {{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
    {{- $ca := genCA (printf "deltadeck-%s" (now | unixEpoch)) $days }}
    {{- $leaf := genSignedCert $name nil (list $host) $days $ca }}
    {{- $data = dict
      "tls.crt" ($leaf.Cert | b64enc)
      "tls.key" ($leaf.Key | b64enc)
      "ca.crt" ($ca.Cert | b64enc)
      "previous-ca.crt" (get $data "ca.crt")
      "expires" (add (now | unixEpoch) (mul $days 86400) | toString | b64enc) }}
  {{- end }}
  {{- $_ := set .Values "issued" $data }}
{{- end }}
{{- toJson .Values.issued }}
{{- end }}
