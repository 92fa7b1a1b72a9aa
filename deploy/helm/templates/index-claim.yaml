{{- $name := include "batchserver.indexClaim" . }}
{{- $index := .Values.index }}
{{- if not (or $index.url $index.claim (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $name)) }}
# This is a hook because the Jobs need it. Uninstalling leaves it, since cursors name the snapshots in it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "batchserver.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "0"
    # The default policy would delete an existing claim of this name.
    helm.sh/hook-delete-policy: hook-failed
spec:
  accessModes: [{{ $index.accessMode }}]
  {{- with $index.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ toJson $index.size }}}
{{- end }}
