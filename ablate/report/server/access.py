"""Who may read the live page: whoever has the token, or with --no-token this machine."""

import ipaddress
import secrets
from urllib.parse import urlsplit

import flask
from flask.typing import ResponseReturnValue

from ablate.report.page.parts import TEMPLATES


def refuse_foreign_host() -> None:
    """Any web page can point its own name at 127.0.0.1 and read the answers, but its requests still carry that name."""
    name = urlsplit(f"//{flask.request.host}").hostname or ""
    try:
        local = name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        local = False
    if not local:
        flask.abort(403, "This dashboard answers only to localhost and loopback addresses.")


def require_token(token: str) -> ResponseReturnValue | None:
    """A token that is typed, or comes in the address, moves to a cookie, so that the address is safe to share."""
    request = flask.request
    cookie = f"ablate-{request.environ['SERVER_PORT']}"  # cookies do not tell ports apart

    def is_right(given: str | None) -> bool:
        return secrets.compare_digest((given or "").strip().encode(), token.encode())

    typed = request.values.get("token")
    if request.path == "/" and is_right(typed):
        response = flask.redirect(".", 303)
        response.set_cookie(cookie, token, httponly=True, samesite="Lax")
        return response
    if is_right(request.cookies.get(cookie)) or (request.authorization and is_right(request.authorization.token)):
        return None
    return TEMPLATES.get_template("token.html").render(was_wrong=typed is not None), 401
