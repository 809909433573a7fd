apiVersion: kubeflow.org/v1
kind: TFJob
metadata: {name: pinned-tfjob, namespace: research}
spec:
  successPolicy: AllWorkers
  runPolicy: {backoffLimit: 5, activeDeadlineSeconds: 3600, cleanPodPolicy: Running}
  tfReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: tensorflow
              image: example/train:1
              workingDir: /
              command: [python, train.py]
              args: [--rate, $(RATE), $$(RATE), "{index}"]
              envFrom:
                - {configMapRef: {name: flags}, prefix: FLAG_}
                - {secretRef: {name: words}}
              env:
                - {name: RATE, value: "0.10"}
                - {name: MODE, valueFrom: {configMapKeyRef: {name: flags, key: MODE}}}
                - {name: FIRST, valueFrom: {secretKeyRef: {name: words, key: ENCODED}}}
            - {name: sidecar, image: example/proxy:1}
    PS:
      restartPolicy: Always
      template: &serving
        spec: {containers: [{name: tensorflow, workingDir: /, command: [python, serve.py]}]}
    Evaluator: {restartPolicy: ExitCode, template: *serving}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: flags}
data: {MODE: fast}
---
apiVersion: v1
kind: Secret
metadata: {name: words}
data: {ENCODED: aGVsbG8=}
stringData: {PLAIN: world}
