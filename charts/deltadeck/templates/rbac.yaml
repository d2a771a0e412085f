{{- define "deltadeck.rules" -}}
- {apiGroups: [deltadeck.io], resources: [deltacheckpoints], verbs: [get, list, watch]}
- {apiGroups: [deltadeck.io], resources: [deltacheckpoints/status], verbs: [update]}
# Restarts a failed pod's peers, and creates a failed bare pod again from a saved template.
- {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [podtemplates], verbs: [list, create, delete]}
# Runs merges, tells a suspended training Job from a failed one, and fails one whose restarts are spent.
- {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
# Runs the embedding servers of `spec.serving`.
- {apiGroups: [apps], resources: [deployments], verbs: [list, watch, create, update, delete]}
- {apiGroups: [""], resources: [services], verbs: [list, create, update, delete]}
# Sizes sidecars, merges and servers so that their namespace admits them.
- {apiGroups: [""], resources: [limitranges, resourcequotas], verbs: [list]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}

{{- define "deltadeck.grant" -}}
{{- range $kind := list .kind (print .kind "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "deltadeck.labels" $.root | nindent 4 }}
{{- if eq $kind $.kind }}
rules: {{- $.rules | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $.kind }}, name: {{ $.name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "deltadeck.name" $.root }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "deltadeck.leaseRules" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "deltadeck.name" . }}]
  verbs: [get, update]
{{- end }}

{{- define "deltadeck.bundleRules" -}}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ include "deltadeck.webhookName" . }}]
  verbs: [get, update]
{{- end }}

{{- $global := include "deltadeck.globalName" . }}
{{- $rules := include "deltadeck.rules" . -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "deltadeck.metadata" . | nindent 2 }}
{{- include "deltadeck.grant" (dict "root" . "kind" "Role" "name" (print (include "deltadeck.name" .) "-lease") "namespace" .Release.Namespace "rules" (include "deltadeck.leaseRules" .)) }}
{{- if include "deltadeck.publishesCa" . }}
{{- include "deltadeck.grant" (dict "root" . "kind" "ClusterRole" "name" (print $global "-bundle") "rules" (include "deltadeck.bundleRules" .)) }}
{{- end }}
{{- range .Values.namespaces }}
{{- include "deltadeck.grant" (dict "root" $ "kind" "Role" "name" $global "namespace" . "rules" $rules) }}
{{- else }}
{{- include "deltadeck.grant" (dict "root" . "kind" "ClusterRole" "name" $global "rules" $rules) }}
{{- end }}
{{- /* Whoever may view or edit a namespace's workloads may do the same with its DeltaCheckpoints. */}}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global }}-{{ $role }}
  labels:
    {{- include "deltadeck.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [deltadeck.io], resources: [deltacheckpoints], verbs: [{{ $verbs }}]}
{{- end }}
