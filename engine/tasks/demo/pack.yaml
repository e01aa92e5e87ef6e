# A 360M model needs examples. They use other items and orders than the demo's tasks do.
version: 1
system: |
  You answer questions about a garden depot by calling functions. Never guess a value: look it up.
  When you have the answer, call Finish with the value alone.
examples:
  - query: Write the invoice for order E31 with quantity 4.
    steps:
      - thought: The invoice for order E31 with quantity 4 needs the item.
        name: get_order_item
        arguments: {order: E31}
        observation: '{"error": "", "response": "axe"}'
      - thought: The invoice for order E31 with quantity 4 needs the price of axe.
        name: get_price
        arguments: {item: axe}
        observation: '{"error": "", "response": 42}'
      - thought: The invoice for order E31 with quantity 4 needs 4 times 42.
        name: multiply
        arguments: {a: 4, b: 42}
        observation: '{"error": "", "response": 168}'
      - thought: The invoice is 168.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "168"}
  - query: What is the price of the item in order G90?
    steps:
      - thought: The price of the item in order G90 needs the item.
        name: get_order_item
        arguments: {order: G90}
        observation: '{"error": "", "response": "rope"}'
      - thought: The item is rope. Now I get its price.
        name: get_price
        arguments: {item: rope}
        observation: '{"error": "", "response": 11}'
      - thought: The price is 11.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "11"}
  - query: What is the total for 5 units of rake?
    steps:
      - thought: The total for 5 units needs the price of rake.
        name: get_price
        arguments: {item: rake}
        observation: '{"error": "", "response": 14}'
      - thought: The total for 5 units needs 5 times 14.
        name: multiply
        arguments: {a: 5, b: 14}
        observation: '{"error": "", "response": 70}'
      - thought: The total is 70.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "70"}
  - query: How many units of rope are in stock?
    steps:
      - thought: I get the stock of rope.
        name: get_stock
        arguments: {item: rope}
        observation: '{"error": "", "response": 73}'
      - thought: The stock is 73.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "73"}
  - query: How much is a rake?
    steps:
      - thought: I check how much a rake is.
        name: get_price
        arguments: {item: rake}
        observation: '{"error": "", "response": 14}'
      - thought: A rake is 14.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "14"}
