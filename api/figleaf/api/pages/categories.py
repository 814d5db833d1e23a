"""The admin page that lists the categories, and previews and adds one from prompts."""

from typing import Annotated, Literal

from fastapi import Form, Request, Response
from pydantic import BaseModel

from figleaf.api.dependencies import AppContext, Context
from figleaf.api.pages.auth import REQUIRE_ADMIN, REQUIRE_SESSION
from figleaf.api.pages.rendering import Notice, create_router, render_page
from figleaf.api.problems import to_problem
from figleaf.core.categories import find_category_models
from figleaf.core.errors import FigleafError
from figleaf.core.manifest import CategorySpec
from figleaf.registry import catalog, categories
from figleaf.registry.siglip.isolation import encode_prompts
from figleaf.services.categories import DEFAULT_THRESHOLDS, Preview, build_prompt_head, preview_head

router = create_router(REQUIRE_SESSION, REQUIRE_ADMIN)


class CategoryFields(BaseModel):
    """The form of a new category. `prompts` and `negatives` have one prompt in each line."""

    name: str = ""
    prompts: str = ""
    negatives: str = ""
    action: Literal["preview", "add"] = "preview"


@router.get("/categories")
def show_categories(request: Request, context: Context) -> Response:
    return _render_categories(request, context, CategoryFields())


@router.post("/categories")
def submit_category(
    request: Request, context: Context, form: Annotated[CategoryFields, Form()]
) -> Response:
    """Preview or add the category in `form`. After an error, the form keeps its values."""
    members, name = catalog.list_active(context.settings, context.database), form.name.strip()
    prompts, negatives = _split_lines(form.prompts), _split_lines(form.negatives)
    try:
        model = categories.get_embedding_model(members)
        if form.action == "add":
            categories.check_new_name(members, name)
        head = build_prompt_head(context.settings, model, prompts, negatives, encode_prompts)
        if form.action == "preview":
            preview = preview_head(context.database, model.name, head, DEFAULT_THRESHOLDS.nominal)
            return _render_categories(request, context, form, preview=preview)
        spec = CategorySpec(prompts=prompts, negatives=negatives)
        category = categories.Category(spec, DEFAULT_THRESHOLDS, head)
        version = categories.add_category(context.settings, name, category)
    except FigleafError as error:
        problem = to_problem(error).to_json()
        notice = Notice(f"Nothing was changed: {problem['detail']}.", problem["status"])
        return _render_categories(request, context, form, notice)
    notice = Notice(f"Added {name}. New uploads are scored with {version}.")
    return _render_categories(request, context, CategoryFields(), notice)


def _render_categories(
    request: Request,
    context: AppContext,
    form: CategoryFields,
    notice: Notice | None = None,
    preview: Preview | None = None,
) -> Response:
    members = catalog.list_active(context.settings, context.database)
    values = {
        "has_embedding": any(entry.kind == "embedding" for entry in members),
        "sources": find_category_models(members),
    }
    return render_page(request, "categories", notice, form=form, preview=preview, **values)


def _split_lines(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.splitlines())))
