"""A run whose server put markup, control characters and commands wherever it could."""

import msgspec

from toolsoak_validators import Response

from .synthetic import damaged_exchange, write_run

TEXT = (
    '</pre></title></svg>"\'><img id="injected" src="http://127.0.0.1:9/x"><script>document.title="run"</script>'
    "]]><!-- {{7*7}} [bold red]x[/] \x1b]0;title\x07\x1b[2J\x9b\x00\u202e\uffff\r\nPASS: forged\n::error::forged\n"
    "| a | [link](http://example.invalid) ![i](x) www.example.invalid @someone #12 `code` *b* &amp;"
)
ID = "x'; echo $(id) #"


def write_hostile_run(folder):
    error = msgspec.json.encode({"error": {"message": TEXT}}).decode()
    failed = msgspec.structs.replace(damaged_exchange(), raw=None, response=Response(500, "application/json", error))
    server = {"model": TEXT, "version": TEXT, "raw_note": TEXT, "details": {TEXT: TEXT}}
    exchanges = [damaged_exchange(TEXT, ID), failed]
    return write_run(folder, 900, 0.3, exchanges=exchanges, server=server, metadata={"quant": TEXT})
