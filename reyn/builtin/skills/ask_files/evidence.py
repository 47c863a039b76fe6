import re

MAX_WORDS = 5
MAX_LEADS = 8
MAX_QUOTE = 300
COMMON = r"the|and|for|are|was|does|did|can|how|who|why|what|when|where|which|this|that|with|from|have|has"


def patterns(artifact):
    """The longest words of the question, since they tend to be the rarest."""
    words = set(re.findall(r"\w{3,60}", artifact["data"]["text"].lower()))
    telling = sorted([word for word in words if not re.fullmatch(COMMON, word)], key=lambda w: (-len(w), w))
    return ["(?i)" + word for word in telling[:MAX_WORDS]]


def leads(artifact):
    """The lines that hold most of the words, a rare word counting for more."""
    scores = {}
    for search in artifact["data"]["found"]:
        for match in search["matches"]:
            key = (match["path"], match["line"], match["text"].strip()[:MAX_QUOTE])
            scores[key] = scores.get(key, 0) + 1 + 1 / len(search["matches"])
    best = sorted(scores, key=lambda key: -scores[key])[:MAX_LEADS]
    lines = [{"path": path, "line": line, "quote": quote} for path, line, quote in best]
    return {"leads": lines, "question": artifact["data"]["text"]}


def claims(artifact):
    cited = artifact["data"]["citations"]
    return [{"path": c["path"], "pattern": re.escape(c["quote"].strip())} for c in cited]


def confirmed(artifact):
    data = artifact["data"]
    matches = [match for search in data["found"] for match in search["matches"]]
    citations = []
    for cited in data["citations"]:
        path, quote = cited["path"].removeprefix("./"), cited["quote"].strip()
        lines = [m["line"] for m in matches if quote and m["path"] == path and quote in m["text"]]
        if lines:
            line = cited["line"] if cited["line"] in lines else lines[0]
            citations.append({"path": path, "line": line, "quote": quote})
    return {"answer": data["answer"], "citations": citations}
