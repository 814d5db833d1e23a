"""The result cache: the stored analyses of earlier uploads with the same SHA-256."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select

from figleaf.core.hashes import Fingerprint
from figleaf.core.verdict import Analysis, Embeddings
from figleaf.database.jobs import Job
from figleaf.database.tables import embeddings, images, previews, skin_maps

_job, _cached = images.alias("job").c, images.alias("cached").c
_NEWEST_MATCH = (
    select(_cached.seq)
    .where(_cached.sha256 == _job.sha256, _cached.decoder_version == bindparam("decoder_version"))
    .order_by(_cached.seq.desc())
    .limit(1)
    .scalar_subquery()
)
_ANALYSES = (
    select(*images.c["sha256", "findings", "pdq"], skin_maps.c.content)
    .add_columns(previews.c.view, previews.c.content)
    .add_columns(embeddings.c.model, embeddings.c.content)
    .select_from(images.join(skin_maps).outerjoin(previews).outerjoin(embeddings))
    .where(images.c.seq.in_(select(_NEWEST_MATCH).where(_job.seq.in_(bindparam("seqs")))))
)


def get_analyses(
    connection: Connection, jobs: Sequence[Job], decoder_version: str
) -> dict[str | None, Analysis]:
    """Return the newest analysis under `decoder_version` of each job's bytes, by SHA-256."""
    parameters = {"seqs": [job.seq for job in jobs], "decoder_version": decoder_version}
    analyses: dict[str | None, Analysis] = {}
    for row in connection.execute(_ANALYSES, parameters):
        sha256, findings, pdq, skin_map, label, jpeg, model, content = row
        fingerprint, stored = Fingerprint.from_bytes(pdq), model and Embeddings(model, content)
        analysis = Analysis(decoder_version, findings, fingerprint, skin_map, embeddings=stored)
        if label:
            analysis = analyses.get(sha256, analysis)
            analysis.previews[label] = jpeg
        analyses[sha256] = analysis
    return analyses
