{{- define "deltadeck.webhook" -}}
{{- $root := .root -}}
name: {{ .name }}.deltadeck.io
admissionReviewVersions: [v1]
sideEffects: None
# A pod that came up without its sidecar would train unprotected.
failurePolicy: Fail
timeoutSeconds: 10
rules:
  - apiGroups: [{{ .group | quote }}]
    apiVersions: [v1]
    resources: [{{ .resource }}]
    operations: [{{ .operations | default "CREATE" }}]
{{- with $root.Values.namespaces }}
namespaceSelector:
  matchExpressions:
    - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
{{- end }}
clientConfig:
  service:
    name: {{ include "deltadeck.name" $root }}
    namespace: {{ $root.Release.Namespace | quote }}
    path: /{{ .name }}
  {{- if not (or $root.Values.certificate.certManager (include "deltadeck.publishesCa" $root)) }}
  {{- $data := include "deltadeck.certificate" $root | fromJson }}
  caBundle: {{ print (get $data "ca.crt" | b64dec) (get $data "previous-ca.crt" | b64dec) | b64enc }}
  {{- end }}
{{- end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "deltadeck.webhookName" . }}
  labels: {{- include "deltadeck.labels" . | nindent 4 }}
  {{- if .Values.certificate.certManager }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ include "deltadeck.name" . }}
  {{- end }}
webhooks:
  - {{ include "deltadeck.webhook" (dict "root" . "group" "" "resource" "pods" "name" "pods") | indent 4 | trim }}
    objectSelector:
      matchExpressions:
        - {key: deltadeck.io/checkpoint, operator: Exists}
  - {{ include "deltadeck.webhook" (dict "root" . "group" "" "resource" "pods" "name" "readers") | indent 4 | trim }}
    objectSelector:
      matchExpressions:
        - {key: deltadeck.io/read, operator: Exists}
  - {{ include "deltadeck.webhook" (dict "root" . "group" "batch" "resource" "jobs" "name" "jobs" "operations" "CREATE, UPDATE") | indent 4 | trim }}
    # The label is on the pod template, which an objectSelector does not see.
    matchConditions:
      - name: labelled
        expression: object.?spec.?template.?metadata.?labels[?'deltadeck.io/checkpoint'].hasValue()
      # Other updates, such as a queue's `suspend`, must not depend on the operator.
      - name: overridden
        expression: >-
          request.operation == 'CREATE'
          || (object.spec.?backoffLimit.orValue(6) == 6 && oldObject.spec.?backoffLimit.orValue(6) != 6)
          || object.spec.?podReplacementPolicy.orValue('') != oldObject.spec.?podReplacementPolicy.orValue('')
---
apiVersion: v1
kind: Service
metadata: {{- include "deltadeck.metadata" . | nindent 2 }}
spec:
  selector: {{- include "deltadeck.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
