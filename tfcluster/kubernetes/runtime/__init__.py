"""What runs in pods: the launcher's pod decides, and each task's pod acts.

launcher.py, seat.py, witnesses.py   the launcher's pod, its view of one task, and who is blamed
board.py, orders.py                  the table on its server, and the messages in that table
pod.py, messenger.py, runner.py      a task's pod, its link to the table, and its processes
replica.py, state_host.py            a task with TF_CONFIG alone, and the stand-in for a ps
saying.py                            tfcluster's own lines in a pod's log
"""
