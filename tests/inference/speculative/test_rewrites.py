from tests.support.conversations import result
from trunkline_inference.speculative.rewrites import copyable_texts
from trunkline_protos.conversation_pb2 import Conversation


def test_only_the_latest_of_many_short_texts_are_rewritten():
    texts = [str(number) for number in range(1000)]
    assert copyable_texts(Conversation(items=map(result, texts))) == texts[-256:]
