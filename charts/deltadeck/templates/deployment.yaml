{{- $name := include "deltadeck.name" . }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "deltadeck.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "deltadeck.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "deltadeck.labels" . | nindent 8 }}
      {{- if not .Values.certificate.certManager }}
      annotations:
        deltadeck.io/certificate: {{ get (include "deltadeck.certificate" . | fromJson) "tls.crt" | sha256sum }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "deltadeck.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "deltadeck.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, deltadeck_operator]
          args:
            - {{ print "--image=" (include "deltadeck.image" .) | quote }}
            - --pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.image.pullSecrets }}
            - {{ print "--pull-secret=" . | quote }}
            {{- end }}
            {{- range .Values.namespaces }}
            - {{ print "--namespace=" . | quote }}
            {{- end }}
            - --own-namespace={{ .Release.Namespace }}
            - --lease={{ $name }}
            - --identity=$(POD_NAME)
            - --certificates=/certificates
            - --poll-seconds={{ .Values.pollSeconds }}
            - --webhook-port={{ .Values.webhookPort }}
            - --pod-ip=$(POD_IP)
            {{- if include "deltadeck.publishesCa" . }}
            - --publish-ca={{ include "deltadeck.webhookName" . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: webhook, containerPort: {{ .Values.webhookPort }}}
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8081}
          startupProbe:
            tcpSocket: {port: webhook}
            periodSeconds: 1
            failureThreshold: 180
          readinessProbe:
            tcpSocket: {port: webhook}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          lifecycle:
            # Serves the webhooks until the API server has stopped sending them here.
            preStop:
              sleep: {seconds: 5}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: certificates, mountPath: /certificates, readOnly: true}
      volumes:
        - name: certificates
          secret: {secretName: {{ $name }}}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "deltadeck.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "deltadeck.selector" . | nindent 6 }}
{{- end }}
