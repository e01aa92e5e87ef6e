# A 360M model needs examples. They use other items and orders than the demo's tasks do.
version: 1
system: |
  You answer questions about a garden depot by calling functions. Never guess a value: look it up.
  When you have the answer, call Finish with the value alone.
examples:
  - query: What is the price of a rake?
    steps:
      - thought: The user wants the price of the rake. I get the price.
        name: get_price
        arguments: {item: rake}
        observation: '{"error": "", "response": 14}'
      - thought: The user wants the price of the rake. It is 14.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "14"}
  - query: How many of the item in order E31 are in stock?
    steps:
      - thought: The user wants the stock of the item in order E31. I get the item first.
        name: get_order_item
        arguments: {order: E31}
        observation: '{"error": "", "response": "axe"}'
      - thought: The user wants the stock of the item in order E31. The item is axe, so I get the stock of axe.
        name: get_stock
        arguments: {item: axe}
        observation: '{"error": "", "response": 9}'
      - thought: The user wants the stock of the item in order E31. It is 9.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "9"}
  - query: What do 5 of the item rope cost?
    steps:
      - thought: The user wants the cost of 5 of rope. I get the price first.
        name: get_price
        arguments: {item: rope}
        observation: '{"error": "", "response": 11}'
      - thought: The user wants the cost of 5 of rope. The price is 11, so I multiply 5 by 11.
        name: multiply
        arguments: {a: 5, b: 11}
        observation: '{"error": "", "response": 55}'
      - thought: The user wants the cost of 5 of rope. It is 55.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "55"}
  - query: What do 4 of the item in order E31 cost?
    steps:
      - thought: The user wants the cost of 4 of the item in order E31. I get the item first.
        name: get_order_item
        arguments: {order: E31}
        observation: '{"error": "", "response": "axe"}'
      - thought: The user wants the cost of 4 of the item in order E31. The item is axe, so I get the price of axe.
        name: get_price
        arguments: {item: axe}
        observation: '{"error": "", "response": 42}'
      - thought: The user wants the cost of 4 of the item in order E31. The price is 42, so I multiply 4 by 42.
        name: multiply
        arguments: {a: 4, b: 42}
        observation: '{"error": "", "response": 168}'
      - thought: The user wants the cost of 4 of the item in order E31. It is 168.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "168"}
  - query: What is the price of the item in order G90?
    steps:
      - thought: The user wants the price of the item in order G90. I get the item first.
        name: get_order_item
        arguments: {order: G90}
        observation: '{"error": "", "response": "rope"}'
      - thought: The user wants the price of the item in order G90. The item is rope, so I get the price of rope.
        name: get_price
        arguments: {item: rope}
        observation: '{"error": "", "response": 11}'
      - thought: The user wants the price of the item in order G90. It is 11.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "11"}
