# A nightly refresh. The service account needs Spark's usual permissions for pods, services and config maps.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: viewgraph-refresh
  namespace: viewgraph
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3 # a retry resumes from the finished stages
      podFailurePolicy:
        rules:
          - action: FailJob # an invalid argument or a missing input, which a retry cannot fix
            onExitCodes: { operator: In, values: [2] }
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: spark
          containers:
            - name: driver
              image: YOUR_IMAGE
              workingDir: /opt/viewgraph
              command: [./spark-submit.sh, refresh]
              args:
                - --properties-file=conf/kubernetes.conf
                - --conf=spark.driver.host=$(POD_IP)
                - --conf=spark.kubernetes.driver.pod.name=$(POD_NAME)
                - --
                - s3a://YOUR_BUCKET/model
                - s3a://YOUR_BUCKET/photos
              env:
                - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
                - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
              envFrom:
                - secretRef: { name: s3-keys } # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
              resources:
                requests: { cpu: "2", memory: 8Gi }
