# Each night, evict what nobody has used for a week. It is for a release that is named kvpeer.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: kvpeer-evict
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        metadata:
          labels: {kvpeer/command: "true"}  # The network policy admits this.
        spec:
          restartPolicy: OnFailure
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, runAsUser: 5710, fsGroup: 5710}
          containers:
            - name: evict
              image: kvpeer:0.2.0
              command: [kvpeer, evict, --older-than=7d]
              env:
                - {name: KVPEER_CONFIG, value: /etc/kvpeer/kvpeer.toml}
                - name: KVPEER_SECRET
                  valueFrom: {secretKeyRef: {name: kvpeer, key: secret}}
              resources:
                requests: {cpu: 100m, memory: 256Mi}
              volumeMounts:
                - {name: config, mountPath: /etc/kvpeer, readOnly: true}
          volumes:
            - name: config
              secret: {secretName: kvpeer-config, defaultMode: 288}  # 0440
