"""ParameterServerStrategy with one script for all roles: tfcluster run configs/one_script.yaml

TF_CONFIG tells each process its role. The training loop is the one in digits.py.
"""

import tensorflow as tf


def main():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type in ("worker", "ps"):
        server = tf.distribute.Server(
            resolver.cluster_spec(),
            job_name=resolver.task_type,
            task_index=resolver.task_id,
            protocol="grpc",
        )
        server.join()  # Never returns. The launcher stops these tasks once the chief is done.
    else:
        # Imported here, so that the servers do not wait for scikit-learn to load.
        import digits

        digits.train(resolver)


if __name__ == "__main__":
    main()
