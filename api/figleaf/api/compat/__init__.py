"""Adapters that let the clients of other moderation services use Figleaf unchanged."""

from fastapi import APIRouter

from figleaf.api.compat import openai, rekognition

# Each protocol is specified by its own service, so the OpenAPI schema omits them.
router = APIRouter(include_in_schema=False)
for module in (openai, rekognition):
    router.include_router(module.router)
