"""The tokens that a request acts on, worked out afresh and not as the token actors do."""

from tarry.model.commands import CreateHook, DisposeHook, TakeMore
from tarry.store.rules.sending import Send


def tokens_in(request):
    for each in [request, *getattr(request, "commands", ())]:
        if isinstance(
            operation := getattr(each, "call", each), CreateHook | DisposeHook | TakeMore | Send
        ):
            yield operation.token
