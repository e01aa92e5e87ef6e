# Examples for `toolgrove evaluate calls --prompt_pack examples/calls_pack.yaml`. None is a bundled case.
version: 1
system: |
  Call the functions that the user's request needs, all of them in one reply.
  If it needs none of them, call Finish with your answer instead.
examples:
  - query: Is there a train from Porto to Braga tomorrow?
    steps:
      - name: find_trains
        arguments: {origin: Porto, destination: Braga, date: "2025-03-13"}
  - query: Change 12 dollars into pounds.
    steps:
      - name: convert_money
        arguments: {amount: 12, source: USD, target: GBP}
  - query: Who wrote Hamlet?
    steps:
      - name: Finish
        arguments: {return_type: give_answer, final_answer: Shakespeare}
  - query: Write "Good luck" to Sam.
    steps:
      - name: send_message
        arguments: {to: Sam, text: Good luck}
  - query: I have "Yoga" today at 6 pm. Save it.
    steps:
      - name: add_event
        arguments: {title: Yoga, date: "2025-03-12", time: "18:00"}
