"""The first page: is the guard still working?"""

from fastapi import APIRouter
from starlette.responses import Response

from guardrail.console.visit import Admitted

router = APIRouter()


@router.get("/")
def overview(visit: Admitted) -> Response:
    return visit.page("base.html")
