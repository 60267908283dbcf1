"""From global descriptors to a model's embeddings, and to their nearest nodes."""

from dataclasses import dataclass

import pandas as pd

from viewgraph.core.stored_names import StageName
from viewgraph.core.vectors import PCA, decode_float16, encode_float16, quantize_to_grid
from viewgraph.search.index import VectorIndex
from viewgraph.storage.arrays import load_arrays
from viewgraph.storage.model import Model
from viewgraph.storage.parquet import read_pandas_table

DESCRIPTOR_COLUMNS = ["id", "digest", "whole"]  # the feature columns that `project_descriptors` reads


def project_descriptors(pca: PCA, features: pd.DataFrame) -> pd.DataFrame:
    """Return `id`, `digest` and `vector`: each global descriptor as a float16 unit embedding in the space of `pca`."""
    embeddings = quantize_to_grid(pca(decode_float16(features.whole)))
    return features[["id", "digest"]].assign(vector=encode_float16(embeddings))


def build_node_index(nodes: pd.DataFrame) -> VectorIndex:
    return VectorIndex.from_vectors(decode_float16(nodes.vector), nodes.node.to_numpy())


def find_nearest_nodes(node_index: VectorIndex, embeddings: pd.DataFrame) -> pd.DataFrame:
    """Return `id`, the nearest `node`, and the cosine `similarity` to it."""
    similarities, nodes = node_index.find_nearest(decode_float16(embeddings.vector))
    return embeddings[["id"]].assign(node=nodes, similarity=similarities)


@dataclass(frozen=True)
class EmbeddingSpace:
    """A model's projection and nodes."""

    pca: PCA
    node_index: VectorIndex

    @classmethod
    def from_model(cls, model: Model) -> EmbeddingSpace:
        nodes = read_pandas_table(model.get_fitted_stage(StageName.NODES).table_directory)
        return cls(load_arrays(PCA, model.get_fitted_stage(StageName.PCA).directory), build_node_index(nodes))

    def embed_rows(self, features: pd.DataFrame) -> pd.DataFrame:
        """Return `id`, `vector` and `node` for the rows of `features` whose status is ok, under their index."""
        ok_features = features[features.status == "ok"]
        if ok_features.empty:
            return ok_features[["id"]].assign(vector=b"", node=0)
        embeddings = project_descriptors(self.pca, ok_features)
        return embeddings[["id", "vector"]].assign(node=find_nearest_nodes(self.node_index, embeddings).node)
