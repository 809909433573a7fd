format: 1
name: every-key
workdir: ..
x-shared: &shared {threads: 3, restarts: 4}
env: {SEED: 007, RATE: 1.10, VERBOSE: no, GREETING: "grüß dich"}
jobs:
  chief:
    command: python train.py --ps={ps_hosts} --title 'two words'
    preload: true
    gpus: 0.5
    restart_on: signal
    restarts: 1
  Worker:
    <<: *shared
    replicas: 3
    command: [python, -u, train.py, "{index}", 010]
    placeholders: false
    env: {SEED: "8"}
    gpus: 2
    restart_on: exit
    kubernetes:
      image: example/worker:2
      python: /opt/worker/bin/python
      workdir: /worker
      resources: {requests: {cpu: 8}, limits: {memory: 16Gi}}
      volumes: [{mountPath: /scratch, emptyDir: {}}]
      labels: {role: trainer}
      annotations: {example.com/note: a worker}
      pod: {nodeSelector: {pool: gpu}}
      container: {imagePullPolicy: Always}
  ps:
    replicas: 2
    ports: [7001, 7002]
    hosts: [store, "fd00::2"]
    gpus: 0
  Actor: {server: false, hosts: [me@node-c]}
  evaluator: 1
  unused: 0
wait_for: [chief, "worker:1"]
restarts: 2
max_restarts: 9
timeouts: {start: 90, run: 1h30m, linger: 0, stop: 500ms, sync: 2m, heartbeat: 7.5s}
checkpoint: {dir: /data/checkpoints, every: 5m, keep: 7}
malloc: system
transport: grpc
backend: ssh
hosts: hostfile
ssh:
  python: ~/venv/bin/python
  address: {node-a: eth1, node-b: 192.0.2.7}
  args: -p 2222 -i key
  workdir: /srv/train
  copy: true
slurm:
  python: /opt/venv/bin/python
  address: "{host}-ib"
  srun: [--cpu-bind=none]
  sbatch: --time=10 --partition=gpu
kubernetes:
  image: example/train:1
  python: python3
  workdir: /app
  resources: {requests: {cpu: 500m, memory: 4Gi}, limits: {cpu: 2}}
  volumes:
    - {name: data, mountPath: /data, readOnly: true, subPath: v1, persistentVolumeClaim: {claimName: sets}}
  labels: {team: vision}
  annotations: {example.com/owner: Vision Team}
  pod: {serviceAccountName: trainer}
  container: {envFrom: [{secretRef: {name: keys}}]}
  namespace: research
  pending: 20m
  launcher:
    image: example/launcher:3
    python: /opt/launcher/bin/python
    workdir: /launcher
    resources: {requests: {cpu: 100m}, limits: {memory: 2Gi}}
    volumes: [{mountPath: /cache, emptyDir: {medium: Memory}}]
    labels: {role: launcher}
    annotations: {example.com/note: the launcher}
    pod: {priorityClassName: high}
    container: {securityContext: {runAsUser: 1000}}
