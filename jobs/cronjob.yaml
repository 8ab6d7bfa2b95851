# Runs the image that Dockerfile builds, every night. Put in your image and your bucket, then:
#   kubectl create secret generic bulkgen-key --from-file=syntic=syntic.key
#   kubectl create secret generic bulkgen-env --from-env-file=shop.env
#   kubectl apply -f jobs/cronjob.yaml
# shop.env sets HEARTBEAT_URL, CHAT_WEBHOOK_URL and the AWS_ variables, without quotes.

apiVersion: batch/v1
kind: CronJob
metadata:
  name: bulkgen-shop
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      # bulkgen does its own retries. A restarted pod would stop for the same reason, and send a second notice.
      backoffLimit: 0
      # This is an hour more than the job's deadline, so that a pod that is stuck cannot block the following nights.
      activeDeadlineSeconds: 14400
      template:
        spec:
          restartPolicy: Never
          # After SIGTERM, bulkgen waits up to 25 s for replies, uploads the output and the journal, and takes up to
          # 30 s to notify.
          terminationGracePeriodSeconds: 180
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: bulkgen
              image: registry.example.com/bulkgen-shop:1
              env:
                - name: SHOP_URL
                  value: s3://my-bucket/shop
                - name: KEY_FILE
                  value: /etc/bulkgen/syntic
              envFrom:
                - secretRef:
                    name: bulkgen-env
              resources:
                requests:
                  cpu: 500m
                  memory: 512Mi
                limits:
                  memory: 1Gi
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
              volumeMounts:
                - name: key
                  mountPath: /etc/bulkgen
                  readOnly: true
                - name: tmp
                  mountPath: /tmp
          volumes:
            - name: key
              secret:
                secretName: bulkgen-key
                defaultMode: 0440
            # This holds the journal, and temporary copies of the files in the bucket.
            - name: tmp
              emptyDir: {}
