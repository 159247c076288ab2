# First make the secret, and a volume claim named checkpoints that all pods can mount at once:
#
#   kubectl create secret generic lockstep --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service # gives pod 0 the name train-0.train
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed # a pod's index is its rank
  completions: 3
  parallelism: 3
  backoffLimit: 30 # one lost pod fails all, and each failure counts
  podReplacementPolicy: Failed # a pod saves and ends before its successor starts
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: registry.example.com/lockstep # yours, with glibc and the command
          command: [lockstep, train, --tcp, --replicas=8, --checkpoint=/checkpoints/run]
          env:
            - name: LOCKSTEP_ADDRESS
              value: "train-0.train:29400"
            - name: LOCKSTEP_SIZE # as completions and parallelism
              value: "3"
            - name: LOCKSTEP_JOB # keeps out the pods of an earlier Job of this name
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: LOCKSTEP_TOKEN
              valueFrom:
                secretKeyRef: {name: lockstep, key: token}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
