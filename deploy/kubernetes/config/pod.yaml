# Added to every pod of the servers and of the indexing Jobs.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001  # a new index volume belongs to root; the read-only data is left as it is
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: batchserver
          image: batchserver
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: index, mountPath: /index}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: batchserver-config}}
        - {name: data, persistentVolumeClaim: {claimName: batchserver-data, readOnly: true}}
        - {name: index, persistentVolumeClaim: {claimName: batchserver-index}}
        - {name: cache, emptyDir: {}}  # outlives a killed container, whose crash marks name the record
        - {name: tmp, emptyDir: {}}
