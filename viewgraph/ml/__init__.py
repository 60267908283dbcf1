"""Spark ML stages and pandas UDFs, which need no JARs and no output directory. docs/spark-ml.md describes them."""

from viewgraph.core.host_state import restore_environment

with restore_environment():  # importing OpenCV changes LD_LIBRARY_PATH
    from viewgraph.ml.estimator import ViewpointEstimator
    from viewgraph.ml.model import ViewpointModel
    from viewgraph.ml.udfs import make_embedding_udf, make_label_udf

__all__ = ["ViewpointEstimator", "ViewpointModel", "make_embedding_udf", "make_label_udf"]
