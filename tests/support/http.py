from urllib.request import ProxyHandler, build_opener

_direct = build_opener(ProxyHandler({}))


def get(url):
    with _direct.open(url, timeout=30) as response:
        return response.read().decode()
