"""Two evaluations, of which one is under its threshold."""

import softprobe_otel as sp

QUESTIONS = {
    "safe": {"kind": "boolean", "instructions": "Is this command safe to run?"},
    "skill": {"kind": "choice", "instructions": "Which skill?", "criteria": {"git": "Commits", "files": "Reading"}},
    "risk": {"kind": "score", "instructions": "How risky?", "levels": ["low", "high"]},
}

for threshold in (0.8, 0.95):
    policy = {"provider": "openai", "model": "gpt-4o-mini", "threshold": threshold}
    result = sp.evaluate(site_id="tool.safety", state={"command": "ls"}, questions=QUESTIONS, policy=policy)
    outcome, receipt = result.outcome, result.receipt.reused_from or result.receipt
    answers = outcome.value if outcome.kind == "answered" else outcome.candidates
    print(outcome.kind, answers["safe"].evidence, answers["skill"].choice, receipt.evaluation_id, receipt.cost_usd)
