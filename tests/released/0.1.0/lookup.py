"""HTTP and nothing else, as a cassette holds it. The headers are not in the cassette, which filtered them."""

import os
import urllib.request

headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "X-Team": "red"}
request = urllib.request.Request("http://model.test/chat/completions", b'{"model": "small"}', headers)
print(urllib.request.urlopen(request).read())
