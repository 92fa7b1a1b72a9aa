{{/* The labels that select the servers. */}}
{{- define "batchserver.selector" -}}
app.kubernetes.io/name: batchserver
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{- define "batchserver.labels" -}}
app.kubernetes.io/name: batchserver
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{/* Quotes an argument or a variable's value. The kubelet would replace $(NAME) in it, and reads $$ as $. */}}
{{- define "batchserver.literal" -}}
{{ toString . | replace "$" "$$" | toJson }}
{{- end }}

{{- define "batchserver.credentialsSecret" -}}
{{ .Values.credentials.secret | default (printf "%s-credentials" .Release.Name) }}
{{- end }}

{{- define "batchserver.indexClaim" -}}
{{ .Values.index.claim | default (printf "%s-index" .Release.Name) }}
{{- end }}

{{/*
The index Job gives this tag to its snapshots, and the servers of the same revision serve them. So a server
that starts later has the same data as the others, and a rollback returns to the earlier data.
*/}}
{{- define "batchserver.tag" -}}
--tag={{ .Release.Namespace }}.{{ .Release.Name }}.{{ .Release.Revision }}
{{- end }}

{{- define "batchserver.configArguments" -}}
- --config=/config/batchserver.yaml
- {{ include "batchserver.literal" (printf "server.index_dir=%s" (.Values.index.url | default "/index")) }}
{{- end }}

{{/*
A pod template without its container's own keys, which the caller appends at an indentation of six.
It takes `root`, `component`, `image`, and `settings` with resources, nodeSelector and tolerations.

The config is an annotation of the pod and not a ConfigMap. Each pod thus keeps the config that belongs to its
tag, and the Jobs, which run before the release's other resources exist, depend on none of them.
*/}}
{{- define "batchserver.pod" -}}
{{- $values := .root.Values -}}
{{- $isServer := eq .component "server" -}}
metadata:
  labels:
    {{- include "batchserver.labels" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .component }}
  annotations:
    batchserver/config: {{ toJson $values.config }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext: {{ toJson $values.podSecurityContext }}
  nodeSelector: {{ toJson .settings.nodeSelector }}
  tolerations: {{ toJson .settings.tolerations }}
  {{- with $values.serviceAccount }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- with $values.imagePullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  volumes:
    - name: config
      downwardAPI:
        items:
          - path: batchserver.yaml
            fieldRef: {fieldPath: "metadata.annotations['batchserver/config']"}
    {{- /* The cache outlives a killed container, whose crash marks name the record that killed it. */}}
    - {name: cache, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    {{- if $isServer }}
    - name: credentials
      secret: {secretName: {{ include "batchserver.credentialsSecret" .root | quote }}}
    {{- end }}
    {{- with $values.data.claim }}
    - name: data
      persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
    {{- end }}
    {{- if not $values.index.url }}
    - name: index
      persistentVolumeClaim: {claimName: {{ include "batchserver.indexClaim" .root | quote }}}
    {{- end }}
    {{- with $values.prepare.claim }}
    - name: prepared
      persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- end }}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
  containers:
    - name: batchserver
      image: {{ quote .image }}
      resources: {{ toJson .settings.resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: config, mountPath: /config, readOnly: true}
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        {{- if $isServer }}
        - {name: credentials, mountPath: /credentials, readOnly: true}
        {{- end }}
        {{- if $values.data.claim }}
        - {name: data, mountPath: {{ toJson $values.data.mountPath }}, readOnly: true}
        {{- end }}
        {{- if not $values.index.url }}
        - {name: index, mountPath: /index}
        {{- end }}
        {{- if $values.prepare.claim }}
        - {name: prepared, mountPath: /prepared, readOnly: {{ ne .component "prepare" }}}
        {{- end }}
        {{- range $values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
      {{- with $values.envSecrets }}
      envFrom:
        {{- range . }}
        - secretRef: {name: {{ quote . }}}
        {{- end }}
      {{- end }}
      {{- if or $isServer $values.env }}
      env:
        {{- if $isServer }}
        - {name: BATCHSERVER_CREDENTIALS, value: /credentials}
        - name: REQUESTED_CORES
          valueFrom:
            resourceFieldRef: {resource: requests.cpu}
        {{- end }}
        {{- range $name, $value := $values.env }}
        - {name: {{ quote $name }}, value: {{ include "batchserver.literal" $value }}}
        {{- end }}
      {{- end }}
{{- end }}
